"""Flower's messages, serialized and passed within one process."""

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto

from onert_train.federated import client_app, get_arrays


def context(node=0):
    return Context(run_id=1, node_id=node + 2, node_config={"share": node}, state=RecordDict(), run_config={})


def sent(message):
    return message_from_proto(message_to_proto(message))


class Grid:
    """What a strategy needs of Flower's grid. Unless it is given a list for them, an error fails the test."""

    def __init__(self, app, nodes=3, errors=None):
        self.app, self.errors = app, errors
        self.contexts = {node + 2: context(node) for node in range(nodes)}

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout):
        in_order = sorted(messages, key=lambda each: each.metadata.dst_node_id)
        replies = [sent(self.app(sent(each), self.contexts[each.metadata.dst_node_id])) for each in in_order]
        reasons = [reply.error.reason for reply in replies if reply.has_error()]
        if self.errors is None:
            assert not reasons
        else:
            self.errors += reasons
        return replies


def ask(make_node, arrays=None, kind="train", on=None, **config):
    arrays = get_arrays(make_node(None).trainer) if arrays is None else arrays
    config = ConfigRecord({key.replace("__", "-"): value for key, value in config.items()})
    message = Message(RecordDict({"arrays": arrays, "config": config}), dst_node_id=2, message_type=kind)
    return sent(client_app(make_node)(sent(message), on or context()))


def numbers(arrays):
    return {name: x for name, array in arrays.items() if (x := array.numpy()).size}


def trained(*arguments, **config):
    reply = ask(*arguments, **config)
    assert not reply.has_error(), reply.error.reason
    return numbers(reply.content["arrays"])
