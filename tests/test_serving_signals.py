"""A signal may reach any thread, and Python handles it only once the main one wakes."""

import signal
import threading

import tiny

from openjev.serving.metrics import Metrics
from openjev.serving.scheduler import Scheduler


def test_an_idle_scheduler_handles_a_signal_that_reached_another_thread():
    scheduler, rescued = Scheduler(tiny.model(), Metrics(), None), []
    before = signal.signal(signal.SIGUSR1, lambda *_: scheduler.close())
    rescue = threading.Timer(8, lambda: (rescued.append(True), scheduler.close()))
    rescue.start()
    threading.Timer(0.3, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)).start()
    try:
        scheduler.run()
    finally:
        rescue.cancel()
        signal.signal(signal.SIGUSR1, before)
    assert not rescued
