"""The soak's clients. They are spread over processes, as one interpreter would hold them up."""

import concurrent.futures
import contextlib
import multiprocessing

from load import disturbances, work
from load.ledger import PROCESSES
from load.tenant import CALL_SECONDS, Tenant, dial

CLIENTS = 64
GROUPS = 4

# How often each is chosen, and the event that shows it to have happened.
MIX = {
    work.call_without_a_session: (6, "calls without a session"),
    work.transfer: (6, "transfers"),
    work.product: (4, "products"),
    work.pipeline: (2, "pipelines"),
    work.swap: (2, "swaps"),
    work.large_message: (2, "large messages"),
    work.scatter_vectors: (3, "scattered vectors"),
    work.store_programs: (3, "stored programs"),
    disturbances.cancel: (1, "cancels"),
    disturbances.miss_a_deadline: (1, "missed deadlines"),
    disturbances.close_during_a_call: (1, "sessions closed during a call"),
    disturbances.disconnect_during_a_call: (1, "disconnects during a call"),
    disturbances.disconnect_during_an_upload: (1, "disconnects during an upload"),
    disturbances.disconnect_during_a_download: (1, "disconnects during a download"),
    disturbances.abandon_an_upload: (1, "abandoned uploads"),
    disturbances.abandon_a_download: (1, "abandoned downloads"),
    disturbances.let_a_lease_expire: (1, "expired leases"),
}
REQUIRED = [*(event for _, event in MIX.values()), "hoards", "refusals for memory"]
# A fast server need not shed anything.
EVENTS = [*REQUIRED, "refusals for overload"]


def visit(tenant, stop):
    """One session. Before each piece of work it asks for its hoard, until it has it."""
    tenant.session, hoard = tenant.open_session(), work.Hoard(tenant)
    weights = [weight for weight, _ in MIX.values()]
    with tenant.leftovers, tenant.ledger.wanting(hoard.size):
        for act in tenant.random.choices(list(MIX), weights, k=tenant.random.randint(2, 12)):
            if stop.is_set():
                break
            if not hoard.is_held:
                with tenant.refusable():
                    hoard.ask()
            with tenant.refusable():
                act(tenant)
            tenant.insist(tenant.session, "Release", prefix="work/")
            disturbances.check_leases(tenant)
        if hoard.is_held:
            hoard.check()
        tenant.insist(tenant.session, "CloseSession")


def keep_visiting(number, address, ledger, limit, ready, stop):
    """A client that fails stops them all."""
    try:
        with dial(address) as channel:
            tenant = Tenant(number, address, channel, ledger, limit)
            ready.wait(CALL_SECONDS)
            while not stop.is_set() and multiprocessing.parent_process().is_alive():
                visit(tenant, stop)
    finally:
        stop.set()


def run_group(numbers, *arguments):
    with concurrent.futures.ThreadPoolExecutor(len(numbers)) as threads:
        for client in [threads.submit(keep_visiting, number, *arguments) for number in numbers]:
            client.result()


@contextlib.contextmanager
def crowd(address, ledger, limit):
    """Runs the clients for the length of the block. Gives an event that a failure sets."""
    ready, stop = PROCESSES.Barrier(CLIENTS + 1), PROCESSES.Event()
    arguments = (address, ledger, limit, ready, stop)
    groups = [
        PROCESSES.Process(target=run_group, args=(range(first, CLIENTS, GROUPS), *arguments))
        for first in range(GROUPS)
    ]
    for group in groups:
        group.start()
    try:
        ready.wait(CALL_SECONDS)
        yield stop
    finally:
        stop.set()
        for group in groups:
            group.join(2 * CALL_SECONDS)
            group.kill()
    statuses = [group.exitcode for group in groups]
    assert statuses == [0] * GROUPS, "a client failed, as standard error shows, or hung"
