# A torch without c10d still ships its headers, so ask what it was built with. The headers that we
# include depend on none of its USE_ macros.
file(GLOB torch_targets "${RANKONE_TORCH_ROOT}/share/cmake/Caffe2/Caffe2Targets.cmake")
if(torch_targets)
  file(STRINGS "${torch_targets}" torch_is_distributed REGEX "USE_DISTRIBUTED")
endif()
if(torch_is_distributed)
  set(RANKONE_DISTRIBUTED ON PARENT_SCOPE)
  set_property(SOURCE collectives.cpp TARGET_DIRECTORY rankone APPEND
               PROPERTY COMPILE_DEFINITIONS RANKONE_DISTRIBUTED)
endif()
