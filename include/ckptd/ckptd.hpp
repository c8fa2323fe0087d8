#pragma once

#include "ckptd/checkpoint_data.hpp"
#include "ckptd/checkpointer.hpp"
#include "ckptd/collection.hpp"
#include "ckptd/follow.hpp"
#include "ckptd/shards.hpp"
