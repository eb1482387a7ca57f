import threading
import time

# Has the future of the flow that runs beside the test. Once that has failed, there is no point in a long wait.
beside = threading.local()


def wait_until(condition, timeout=90):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {condition}"
        if waited > 10 and (flow := getattr(beside, "flow", None)) and flow.done():
            flow.result()
        time.sleep(0.05)
    return value
