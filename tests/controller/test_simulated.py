from tests.support.simulation import Simulation


def training(**spec):
    world = Simulation()
    world.edit(**spec)
    world.advance()
    world.end("check", 0)
    assert world.advance().reason == "Training"
    return world


def test_a_connection_error_that_keeps_coming_uses_up_the_retries():
    world = training(maxRetries=1)
    reasons = []
    for _ in range(4):
        world.end("train", 76)
        reasons.append(world.advance().reason)
    assert reasons == ["Training"] * 3 + ["RetriesExhausted"] and "NCCL error" in world.advance().message


def test_free_restarts_back_off_only_while_there_is_no_progress():
    world = training(maxRetries=0)
    delays = []
    for step in (1, 1, 1, 1, 1, 2):
        world.step = step - 1
        world.end("train", 75)
        world.job_controller()
        delays.append((world.reconcile().status.ledger.not_before - world.now).total_seconds())
        assert world.advance().reason == "Training"
    assert delays == [0, 0, 5, 15, 35, 0]


def test_a_pod_on_a_dead_node_is_named():
    world = training()
    world.pods[-1]["metadata"] |= {"name": "stuck", "deletionTimestamp": world.now.isoformat()}
    assert (ready := world.advance()).reason == "NodeLost" and "kubectl delete pod stuck --force" in ready.message


def test_a_run_that_a_bad_edit_spares_still_has_its_deadline():
    world = training(activeDeadlineSeconds=2000)
    world.edit(lora={"rank": 8})
    world.advance()
    world.end("check", 2)
    assert "goes on" in world.advance().message
    for _ in range(5):
        world.advance()
    assert "deletionTimestamp" in world.jobs[1]["metadata"] and "goes on" not in world.advance().message


def test_time_in_suspension_does_not_count():
    world = training(activeDeadlineSeconds=2000)
    world.edit(suspend=True)
    world.advance()
    world.end("train", 75)
    for _ in range(20):
        assert world.advance().reason == "Suspended"
    world.edit(suspend=False)
    assert [world.advance().reason for _ in range(6)][::5] == ["Training", "DeadlineExceeded"]


def test_a_pod_whose_container_has_just_ended_is_not_starting_again():
    world = training()
    world.end("train", 0)
    world.pods[-1]["status"]["phase"] = "Running"
    assert world.advance().reason == "Training"
