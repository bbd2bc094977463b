gemmd_test(kernels_test
  SOURCES huge_products_test.cc indexing_test.cc kernels_test.cc products_test.cc rearrange_test.cc
    routing_test.cc rows_test.cc search_test.cc weights_test.cc
  LIBRARIES gemmd_kernels gemmd_cpu)
