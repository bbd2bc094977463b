gemmd_test(kernels_test SOURCES kernels_test.cc LIBRARIES gemmd_kernels gemmd_cpu)
