"""Ctrl-C and its kin, which a dispatcher holds back while it runs guards, a translator or an entry.

An interrupt is an exception that a signal handler raises, or that another thread sends. Code beneath a dispatcher
takes one where it can deliver it, and releases them while it calls the program's own code. One that nobody takes is
raised when the dispatcher returns.
"""

from sot_guards._native import call_interruptibly as call
from sot_guards._native import call_shielded, thread_switches
from sot_guards._native import interrupt_is_pending as is_pending
from sot_guards._native import postpone_interrupt as postpone
from sot_guards._native import take_interrupt as take

__all__ = ["call", "call_shielded", "is_pending", "postpone", "take", "thread_switches"]
