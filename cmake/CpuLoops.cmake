# Compiles the CPU's inner loops once for each ISA, with the flags of torch's own levels.

set(isa_levels DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isa_levels AVX2 AVX512)
endif()
set(flags_AVX2 -mavx2 -mfma -mf16c)
set(flags_AVX512 ${flags_AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)

cmake_path(SET loops NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../src/kernels/cpu/loops/loops.cpp")
foreach(isa IN LISTS isa_levels)
  string(TOLOWER ${isa} name)
  add_library(rankone_${name} OBJECT "${loops}")
  target_link_libraries(rankone_${name} PRIVATE rankone_settings)
  target_compile_definitions(rankone_${name} PRIVATE CPU_CAPABILITY=${isa} CPU_CAPABILITY_${isa}
                             RANKONE_ISA_NAME="${name}")
  # A compiler that fused products by itself could round a tail differently from a whole vector.
  target_compile_options(rankone_${name} PRIVATE ${flags_${isa}} -ffp-contract=off -fno-math-errno)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND flags_${isa})
    # Generic tuning splits unaligned 32-byte accesses in two, and GCC 12's own AVX-512 headers
    # trip its warnings.
    target_compile_options(rankone_${name} PRIVATE -mtune=haswell -Wno-maybe-uninitialized
                           -Wno-uninitialized)
  endif()
  list(APPEND loop_objects $<TARGET_OBJECTS:rankone_${name}>)
endforeach()
target_sources(rankone PRIVATE ${loop_objects})
