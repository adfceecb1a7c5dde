"""The private TensorFlow modules that Sluice uses. No other module imports `tensorflow.python`."""

# ruff: noqa: F401
from tensorflow.core.framework import attr_value_pb2, full_type_pb2
from tensorflow.core.function.polymorphism import function_type
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.eager import (
    backprop,
    backprop_util,
    cancellation,
    context,
    execute,
    forwardprop,
    forwardprop_util,
    record,
)
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    eager_function_run,
    polymorphic_function,
)
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    func_graph,
    function_def_to_graph,
    meta_graph,
    op_def_registry,
    ops,
    random_seed,
)
from tensorflow.python.ops import (
    cond_v2,
    control_flow_ops,
    control_flow_util,
    control_flow_util_v2,
    control_flow_v2_func_graphs,
    default_gradient,
    functional_ops,
    gradients_util,
    handle_data_util,
    list_ops,
    map_fn,
    resource_variable_ops,
    tensor_array_ops,
    while_v2,
)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.profiler import trace
from tensorflow.python.saved_model import (
    fingerprinting_utils,
    function_deserialization,
    save_context,
)
from tensorflow.python.util import nest, traceback_utils, variable_utils
