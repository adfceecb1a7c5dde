from tf_sluice.cli.main import run

run()
