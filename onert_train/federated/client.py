"""The Flower app that runs on each device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import flwr.app
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from flwr.common.constant import ErrorCode

from onert_train.compiler.memory.limit import room_for_messages
from onert_train.federated.node import LOG, Node, answer_adjusted, private
from onert_train.federated.request import Request
from onert_train.federated.task_node import TaskNode
from onert_train.ir.errors import Error, OptionError
from onert_train.training.trainer import Trainer


def client_app(make_node: Callable[[Context], Node | TaskNode], *, mods: Sequence[Mod] = ()) -> ClientApp:
    """Makes an app that trains and evaluates. `make_node` is called for each message."""
    if not callable(make_node):
        raise OptionError(
            f"client_app takes a function from Flower's Context to a Node, not a {type(make_node).__name__}"
        )
    app = ClientApp(mods=list(mods))
    app.train()(partial(_reply, Request.to_train, make_node))
    app.evaluate()(partial(_reply, Request.to_evaluate, make_node))
    return app


def _reply(
    read: Callable[[RecordDict, Context], Request],
    make_node: Callable[[Context], Node | TaskNode],
    message: Message,
    context: Context,
) -> Message:
    try:
        request = read(message.content, context)
        with room_for_messages([len(array.data) for array in request.arrays.values()]):
            with private():
                node = make_node(context)
            if isinstance(node, TaskNode):
                return Message(node.answer(request), reply_to=message)
            if isinstance(node, Node) and isinstance(node.trainer, Trainer):
                return Message(answer_adjusted(node, request), reply_to=message)
        raise OptionError(
            "the function that was given to client_app must return Node(trainer, data) or TaskNode(model, data)"
        )
    except Error as error:
        LOG.error("%s", error)
        return Message(flwr.app.Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)
