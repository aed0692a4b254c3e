"""The public names of this package. `treadle/_exports.py` reads this file."""

from treadle.interop.jax_arrays import device_from_jax as device_from_jax
from treadle.interop.jax_arrays import device_to_jax as device_to_jax
from treadle.interop.jax_arrays import dtype_from_jax as dtype_from_jax
from treadle.interop.jax_arrays import dtype_to_jax as dtype_to_jax
from treadle.interop.jax_arrays import from_jax as from_jax
from treadle.interop.jax_arrays import to_jax as to_jax
from treadle.interop.operators import JaxCallableGraphMode as JaxCallableGraphMode
from treadle.interop.operators import JaxModulePreloadMode as JaxModulePreloadMode
from treadle.interop.operators import jax_callable as jax_callable
from treadle.interop.operators import jax_kernel as jax_kernel
from treadle.interop.operators import torch_op as torch_op
from treadle.interop.sharing import from_dlpack as from_dlpack
from treadle.interop.sharing import to_dlpack as to_dlpack
from treadle.interop.torch_arrays import device_from_torch as device_from_torch
from treadle.interop.torch_arrays import device_to_torch as device_to_torch
from treadle.interop.torch_arrays import dtype_from_torch as dtype_from_torch
from treadle.interop.torch_arrays import dtype_to_torch as dtype_to_torch
from treadle.interop.torch_arrays import from_torch as from_torch
from treadle.interop.torch_arrays import stream_from_torch as stream_from_torch
from treadle.interop.torch_arrays import stream_to_torch as stream_to_torch
from treadle.interop.torch_arrays import to_torch as to_torch
