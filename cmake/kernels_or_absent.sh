#!/bin/sh
# Runs nvcc's command line. If the kernels fail to compile, compiles absent.cpp into their object
# file instead, so that the rest of the library still links.

"$@" && exit
echo "rankone: no CUDA kernels, because they failed to compile; the rest is built without them" >&2
for argument; do
  shift
  case $argument in
    cu) argument=c++ ;; # the language, after -x
    */backend.cu) argument=${argument%backend.cu}absent.cpp ;;
  esac
  set -- "$@" "$argument"
done
exec "$@"
