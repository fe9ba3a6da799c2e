"""Prints, as JSON, what a run in each precision changes of torch's classes and modules and of the user's."""

import gc
import json
import sys
import types

from support.harness import HALF_PRECISIONS, Host, adamw
from support.hooked import Clamp


def functions(module):
    """Of torch's modules, of the classes in them, and of the classes of this program, by owner and name."""
    owners = [one for name, one in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners += [one for owner in owners for one in list(vars(owner).values()) if type(one) is type or is_class(one)]
    owners += [Clamp, *type(module).__mro__]
    kinds = types.FunctionType, types.BuiltinFunctionType, staticmethod, classmethod
    return {
        (owner, name): value
        for owner in owners
        for name, value in list(vars(owner).items())
        if issubclass(type(value), kinds)
    }


def is_class(value):
    return issubclass(type(value), type)


def changes(precision):
    def look(self, *_):
        self.seen.append((functions(self), {type(p.grad).__name__ for p in self.parameters()}))

    module = Host().module(optimizer=adamw, forward=lambda self, x: Clamp.apply(self.net(x)), on_train_batch_end=look)
    module.net[2].weight.register_hook(hook := lambda grad: grad)
    before = functions(module)
    Host().fit(precision, module, 2, gradient_clip_val=0.1, accumulate_grad_batches=2)
    gc.collect()
    after, known = functions(module), {owner for owner, _ in before}

    def changed(now):
        places = [place for place in now if place[0] in known and now[place] is not before.get(place)]
        return sorted({f"{owner.__name__}.{name}" for owner, name in places})

    assert list(module.net[2].weight._backward_hooks.values()) == [hook]
    during = sorted({name for now, _ in module.seen for name in changed(now)})
    return dict(during=during, after=changed(after), grads=sorted(set().union(*(kinds for _, kinds in module.seen))))


if __name__ == "__main__":
    Host().fit(None, Host().module(optimizer=adamw), 1)  # torch patches itself when it makes its first optimizer
    print(json.dumps({precision: changes(precision) for precision in ["32-true", *HALF_PRECISIONS]}))
