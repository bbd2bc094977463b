# The settings of what a release ships, for `cmake -C`. Ada and Blackwell can run a development
# build too, but its code for them is Ampere's, which converts FP8 in software.
set(CMAKE_CUDA_ARCHITECTURES "80;89-real;90a-real;100-real;120-real" CACHE STRING
  "GPUs to compile for")
