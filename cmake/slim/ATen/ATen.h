// Stands in for torch's ATen.h where c10d's headers include it. The real one declares every
// operator, which is a third of all that the compiler would read, and they call only these.

#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
