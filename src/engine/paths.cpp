#include "engine/paths.h"

#include <c10/core/DeviceGuard.h>

#include "engine/validate.h"

namespace rankone::engine {

void run_job(Job job) {
  const at::Device device = job.first_slot().param.device();
  const c10::DeviceGuard guard(device);
  if (const kernels::Backend* backend = backend_of(job.group, device)) {
    run_fused(std::move(job), *backend);
  } else {
    run_portable(std::move(job));
  }
}

void run_pass(Job job, kernels::Pass pass, const at::Tensor& values) {
  const at::Device device = job.first_slot().param.device();
  const c10::DeviceGuard guard(device);
  if (const kernels::Backend* backend = backend_of(job.group, device)) {
    run_fused_pass(std::move(job), *backend, pass, values);
  } else {
    run_portable_pass(job, pass, values);
  }
}

}  // namespace rankone::engine
