"""Observers, for `observers=[...]` of a session or trainer."""

from onert_train.compiler.observer import Compiled, Event, Observer
from onert_train.observers.dump import Dump
from onert_train.observers.log import Log
from onert_train.observers.minmax import MinMax
from onert_train.observers.profile import Profile
from onert_train.observers.trace import Trace

__all__ = ["Compiled", "Dump", "Event", "Log", "MinMax", "Observer", "Profile", "Trace"]
