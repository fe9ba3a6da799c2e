// Every rule. One that is listed here runs on each instruction set and on CUDA, in each format.
#pragma once

#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/sgd.h"

namespace pp {
namespace {

using Rules = List<Adam, Sgd, Lamb>;

}  // namespace
}  // namespace pp
