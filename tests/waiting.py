import time

# The futures of flows that run beside the test. Once one has failed, there is no point in a long wait.
flows = []


def wait_until(condition, timeout=90):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {condition}"
        for flow in flows:
            if waited > 10 and flow.done():
                flow.result()
        time.sleep(0.05)
    return value
