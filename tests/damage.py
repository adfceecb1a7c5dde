"""Seeded faults, of the kinds that edited or hostile files have, for any graph."""

import tensorflow as tf

TF1_OPS = ["Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger"]
TF1_OPS += ["RefSwitch", "RefMerge", "RefEnter", "Identity", "NoOp", "_SwitchN", "Const", "Assign"]
# Invalid, float, int32, string, bool, resource, variant, a reference, and one that does not exist.
TYPES = [0, 1, 3, 7, 10, 20, 21, 101, 99]
INTEGERS = [-1, 0, 3, 2**40]


class Damage:
    """Each public method makes one fault, or none if the place that it picks does not allow it."""

    def __init__(self, graph_def, rng):
        self._rng, self._library = rng, graph_def.library.function
        self._function = rng.choice(self._library or [None])
        self._callees = [function.signature.name for function in self._library] + ["missing"]
        bodies = [graph_def.node, *(function.node_def for function in self._library)]
        self._all = [node for body in bodies for node in body]
        self._nodes = rng.choice([body for body in bodies if body])
        self._node, self._other = rng.choice(self._nodes), rng.choice(self._nodes)

    def _any_key(self, table):
        return self._rng.choice(sorted(table) or ["T"])

    def _any_attr(self, node):
        return node.attr[self._any_key(node.attr)]

    def _rewire(self, sources):
        if self._node.input and sources:
            self._node.input[self._rng.randrange(len(self._node.input))] = self._rng.choice(sources)

    def input_of_the_same_type(self):
        """Often makes a cycle, or an edge between frames."""
        alike = [each for each in self._nodes if each.attr.get("T") == self._node.attr.get("T")]
        self._rewire(self._rng.choice(alike).input)

    def input_of_any_type(self):
        self._rewire([*self._other.input, f"^{self._other.name}", f"{self._other.name}:9", "lost"])

    def fewer_inputs(self):
        if self._node.input:
            del self._node.input[self._rng.randrange(len(self._node.input))]

    def more_inputs(self):
        self._node.input.append(self._rng.choice([*self._other.input, self._other.name]))

    def wait(self):
        self._node.input.append(f"^{self._other.name}")

    def missing_node(self):
        self._nodes.remove(self._node)

    def repeated_name(self):
        self._node.name = self._other.name

    def another_op(self):
        ops = self._rng.choice([TF1_OPS, self._callees, [node.op for node in self._all]])
        self._node.op = self._rng.choice(ops)

    def integer_attribute(self):
        counts = [attr for attr in sorted_values(self._node.attr) if attr.HasField("i")]
        self._rng.choice(counts or [self._any_attr(self._node)]).i = self._rng.choice(INTEGERS)

    def type_attribute(self):
        self._any_attr(self._node).type = self._rng.choice(TYPES)

    def foreign_attribute(self):
        self._any_attr(self._node).CopyFrom(self._any_attr(self._other))

    def missing_attribute(self):
        self._node.attr.pop(self._any_key(self._node.attr), None)

    def list_attribute(self):
        lists = [
            items
            for attr in self._attrs()
            for items in (attr.list.type, attr.list.shape, attr.list.func)
            if items
        ]
        if lists:
            items = self._rng.choice(lists)
            items.pop() if self._rng.random() < 0.5 else items.append(items[0])

    def constant(self):
        tensors = [attr.tensor for attr in self._attrs() if attr.tensor.dtype in (1, 3)]
        if not tensors:
            return
        tensor = self._rng.choice(tensors)
        value = self._rng.choice([-1, 0, 7, [], [-1, 2], [[1]], [2] * 7])
        tensor.CopyFrom(tf.make_tensor_proto(value, tensor.dtype))
        if self._rng.random() < 0.2:
            tensor.tensor_shape.dim.add().size = self._rng.choice([-1, -2, 0, 3])

    def clashing_frame(self):
        enters = [node for node in self._nodes if node.op == "Enter"] or [self._node]
        enter, other = self._rng.choice(enters), self._rng.choice([*enters, self._other])
        enter.attr["is_constant"].b ^= self._rng.random() < 0.5
        enter.attr["frame_name"].s = other.attr["frame_name"].s

    def another_callee(self):
        """May be missing, of another signature, or the caller itself."""
        calls = [attr.func for attr in self._attrs() if attr.HasField("func")]
        calls += [function for attr in self._attrs() for function in attr.list.func]
        call = self._rng.choice(calls or [self._node.attr["f"].func])
        call.name = self._rng.choice(self._callees)

    def recursion(self):
        if self._function:
            signature = self._function.signature
            arguments = [argument.name for argument in signature.input_arg]
            self._function.node_def.add(name="again", op=signature.name, input=arguments)
            for result in signature.output_arg[:1]:
                self._function.ret[result.name] = f"again:{result.name}:0"

    def missing_function(self):
        if self._function:
            self._library.remove(self._function)

    def signature(self):
        if not self._function:
            return
        signature = self._function.signature
        arguments = self._rng.choice([signature.input_arg, signature.output_arg])
        argument = self._rng.choice(arguments or [arguments.add()])
        match self._rng.randrange(4):
            case 0:
                argument.type = self._rng.choice(TYPES)
            case 1:
                arguments.remove(argument)
            case 2:
                signature.is_stateful ^= True
            case 3:
                argument.number_attr = "count"
                length = signature.attr.add(name="count", type="int").default_value
                length.i = self._rng.choice([1, *INTEGERS])

    def result(self):
        if self._function:
            results, nodes = self._function.ret, self._function.node_def
            sources = ["lost", *sorted_values(results), *(x for node in nodes for x in node.input)]
            table = self._rng.choice([results, results, self._function.control_ret])
            table[self._any_key(table)] = self._rng.choice(sources)

    def _attrs(self):
        return [attr for node in self._all for attr in sorted_values(node.attr)]


def sorted_values(table):
    return [table[key] for key in sorted(table)]


FAULTS = [fault for name, fault in vars(Damage).items() if not name.startswith("_")]
# These often leave a graph that passes the first checks, and so reach further.
FAULTS += 3 * [Damage.input_of_the_same_type, Damage.wait, Damage.constant]


def damaged(graph_def, rng):
    """A copy with a few faults."""
    result = tf.compat.v1.GraphDef()
    result.CopyFrom(graph_def)
    result.library.function.sort(key=lambda function: function.signature.name)
    for _ in range(rng.choice([1, 1, 2, 4])):
        rng.choice(FAULTS)(Damage(result, rng))
    return result
