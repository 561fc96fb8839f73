#pragma once

#include "engine/distributed/collectives.h"
#include "engine/sharding.h"
