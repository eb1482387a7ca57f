"""How both ends use Dask: for connections, TLS and heartbeats, but not for deciding what runs where."""

import logging

from distributed import Security

from prefect_spot.store.objects import Store

OP = "prefect-spot"

CONFIG: dict[str, object] = {
    # Dask would evict every node after a stall of the flow's own process; the planner judges silence.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.preload": [],
    "distributed.scheduler.idle-timeout": None,
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "60s",
}


def quiet_logs() -> None:
    """Lost workers are routine here, and the fleet reports them in its own words."""
    logging.getLogger("distributed").setLevel(logging.ERROR)


def make_credentials(store: Store, key: str) -> Security:
    security: Security = Security.temporary()
    pem = security.get_tls_config_for_role("worker")
    store.write_json(key, {"cert": pem["cert"], "key": pem["key"]})
    return security


def load_credentials(store: Store, key: str) -> Security:
    pem = store.read_json(key)
    return Security(
        require_encryption=True,
        tls_ca_file=pem["cert"],
        tls_worker_cert=pem["cert"],
        tls_worker_key=pem["key"],
    )
