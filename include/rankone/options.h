#pragma once

// Each optimizer's options stand beside it.
#include <rankone/optimizers.h>
