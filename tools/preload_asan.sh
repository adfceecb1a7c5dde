#!/bin/bash
# Runs a command with AddressSanitizer loaded first. It needs libstdc++ to intercept exceptions.
# Instrumented frames are several times larger, and the tests nest to the limit.
ulimit -s 65536
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" exec "$@"
