"""Turns what a failed numba function leaves behind into the exception that it raised.

Only the calling thread does this, after the run, so that no worker ever needs the GIL.
"""

from typing import Any

import numba
from numba import extending, types
from numba.core import callconv


@extending.intrinsic
def _propagate(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        description = builder.inttoptr(arguments[0], callconv.excinfo_ptr_t)
        convention = context.call_conv
        status = convention._get_return_status(builder, callconv.RETCODE_USEREXC, description)
        convention.return_status_propagate(builder, status)

    return types.void(types.int64), generate


@numba.njit
def _raise(address: int) -> None:
    _propagate(address)


def exception_at(address: int) -> BaseException:
    try:
        _raise(address)
    except BaseException as error:
        return error
    raise AssertionError("numba has lost an exception")
