#!/bin/bash
# Runs a command with AddressSanitizer loaded first. It needs libstdc++ to intercept exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" exec "$@"
