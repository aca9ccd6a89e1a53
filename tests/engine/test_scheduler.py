import threading

from tests.support import assert_same


def test_a_short_job_waits_one_pass_for_a_long_one_and_cancelling_stops_that(toy):
    long, short = toy.encode("Some words. " * 3000), toy.encode("Hi")
    widths, started, submitted = [], threading.Event(), threading.Event()

    def note(_, inputs):
        widths.append(inputs[0].numel())
        started.set()
        submitted.wait(10)

    toy.scheduler.score([short]).result()
    with toy.model.get_input_embeddings().register_forward_pre_hook(note):
        slow = toy.scheduler.score([long])
        started.wait(10)
        quick = toy.scheduler.score([short])
        quick.add_done_callback(lambda _: slow.cancel())
        submitted.set()
        (score,) = quick.result()
        toy.scheduler.score([short]).result()
    assert widths[1] < len(short.ids) and len(widths) == 3 and max(widths) <= toy.scheduler.budget
    assert_same(toy.verdict(short, score), toy.check("Hi"))


def test_a_long_job_gets_the_verdict_of_check(toy):
    passage = toy.encode("Some words. " * 100)
    (score,) = toy.scheduler.score([passage]).result()
    assert_same(toy.verdict(passage, score), toy.check("Some words. " * 100))
