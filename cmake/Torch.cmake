# Defines rankone::torch from the libtorch folder RANKONE_TORCH_ROOT, and rankone::torch_cpu, the
# part of it that every variant of torch has.
#
# torch's own package is not used: in a CUDA wheel it fails unless a CUDA toolkit is installed.

function(rankone_torch_version root result)
  file(GLOB headers "${root}/include/torch/headeronly/version.h"
       "${root}/include/torch/csrc/api/include/torch/version.h")
  set(version "")
  foreach(header IN LISTS headers)
    file(READ "${header}" text)
    if(text MATCHES "TORCH_VERSION_MAJOR ([0-9]+).*#define TORCH_VERSION_MINOR ([0-9]+)")
      set(version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
    endif()
  endforeach()
  if(NOT version)
    message(FATAL_ERROR "There is no libtorch in '${root}'. Set RANKONE_TORCH_ROOT to the folder "
                        "that holds torch's include and lib folders.")
  endif()
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

function(rankone_torch_library root name result)
  set(${result} "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}"
      PARENT_SCOPE)
endfunction()

function(rankone_import_torch root)
  if(TARGET rankone::torch)
    return()
  endif()
  add_library(rankone::torch_cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(rankone::torch_cpu
                             INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
  foreach(name torch_cpu c10)
    rankone_torch_library("${root}" ${name} library)
    target_link_libraries(rankone::torch_cpu INTERFACE "${library}")
  endforeach()
  add_library(rankone::torch INTERFACE IMPORTED GLOBAL)
  target_link_libraries(rankone::torch INTERFACE rankone::torch_cpu)
  rankone_torch_library("${root}" torch_cuda library)
  if(EXISTS "${library}")
    # Nothing calls it by name: it registers the CUDA operators when it is loaded.
    target_link_directories(rankone::torch INTERFACE "${root}/lib")
    target_link_libraries(rankone::torch
                          INTERFACE "-Wl,--push-state,--no-as-needed,-ltorch_cuda,--pop-state")
  endif()
endfunction()
