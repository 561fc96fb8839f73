file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_C MODULE WITH_SOABI ${sources})
rankone_torch_library("${RANKONE_TORCH_ROOT}" torch_python torch_python)
target_sources(_C PRIVATE ${kernel_objects})
target_link_libraries(_C PRIVATE rankone_settings rankone_few_operators Threads::Threads
                                 "${torch_python}")
target_precompile_headers(_C PRIVATE <torch/csrc/utils/pybind.h> <pybind11/stl.h>)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)
# pybind11's templates are slow to optimize, and neither they nor the core do arithmetic.
target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O1>)
if(NOT APPLE)
  file(CONFIGURE OUTPUT exports.txt CONTENT "{ global: PyInit__C; local: *; };\n")
  target_link_options(_C PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.txt")
endif()

if(RANKONE_PACKAGE)
  rankone_add_core(_C) # so torch's headers are parsed once
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # passes that take long and gain nothing here
    target_compile_options(_C PRIVATE -fno-inline-functions-called-once -fno-ipa-modref -fno-dse
                           -fno-thread-jumps -fno-tree-dominator-opts -fno-tree-pta)
  endif()
  if(RANKONE_FRONTEND)
    add_library(rankone_frontend OBJECT ${frontend_sources})
    target_link_libraries(rankone_frontend PRIVATE rankone_settings)
    target_link_libraries(_C PRIVATE rankone_frontend)
  endif()
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  install(TARGETS _C DESTINATION rankone)
  return()
endif()

target_link_libraries(_C PRIVATE rankone_core)

# In a checkout the binary goes into the package, and with it the note of the torch that it fits.
set(package "${PROJECT_SOURCE_DIR}/python/rankone")
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
file(GLOB torch_version "${RANKONE_TORCH_ROOT}/version.py")
set(fit "${CMAKE_CURRENT_BINARY_DIR}/_C.json")
add_custom_command(OUTPUT "${fit}" DEPENDS "${package}/_builder/fit.py" ${torch_version}
                   COMMAND Python::Interpreter "${package}/_builder/fit.py" "${fit}"
                           "${RANKONE_TORCH_ROOT}" VERBATIM)
add_custom_target(rankone_fit DEPENDS "${fit}")
add_dependencies(_C rankone_fit)
set_property(TARGET _C APPEND PROPERTY LINK_DEPENDS "${fit}")
add_custom_command(TARGET _C POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy "${fit}" "${package}"
                   VERBATIM)
