// Every rule. One that is listed here runs on each instruction set and on CUDA, in each format.
#pragma once

#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/novograd.h"
#include "rules/sgd.h"

namespace pp {
namespace {

using Rules = List<Adam, Sgd, Lamb, Lion, Adagrad, NovoGrad>;

}  // namespace
}  // namespace pp
