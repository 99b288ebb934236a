"""The `job` fixture: a `Scenario` that has run. Much of a job is waiting, so they overlap."""

import os
from concurrent.futures import ThreadPoolExecutor

import launch
import pytest
import scenarios

JOBS_AT_ONCE = 4


@pytest.fixture(scope="module")
def started_jobs(request):
    launch.python()  # which starts the servers, before several threads ask for them
    jobs = {}
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        for item in (test for test in request.session.items if test.path == request.path):
            scenario = item.callspec.params.get("job") if hasattr(item, "callspec") else None
            if isinstance(scenario, scenarios.Scenario) and repr(scenario) not in jobs:
                jobs[repr(scenario)] = pool.submit(scenarios.run, scenario)
        yield jobs
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def job(request, started_jobs):
    if request.param.on_hosts:
        launch.require("nft")
        if os.geteuid() != 0:
            launch.unavailable("network namespaces need root")
    return started_jobs[repr(request.param)].result()
