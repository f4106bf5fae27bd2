"""What the tests of attaching and finalizing CUPTI have their programs do."""

from . import GPUFETTO

FINALIZED = "state().finalized"
RELEASED = "wait_for(lambda: not state().subscribed and not state().kinds)"
LINKED = "launch_id IS NOT NULL"
STEPS = """
    def replay(graph=1, stream=7):
        launch_graph([work(stream=stream, graph=graph, node=1)], stream, graph); sync_stream(stream)
    def step(stream=7):
        launch(stream=stream); sync_stream(stream)
    pause = lambda: time.sleep(0.002)
    init()"""
# Long enough for the worker to have tried, but not to have given up.
A_WHILE = "time.sleep(0.6)"
# The rule for finalizing applies to a program that asks for it.
FINALIZING = [GPUFETTO, "run", "--set", "finalize=on", "--"]


def start_dormant(lab, gpus="2", **options):
    """Starts traced, and a dormant program that has STEPS and sees that many GPUs."""
    lab.start_traced()
    return lab.dormant(STEPS, env={"SIM_GPUS": gpus}, **options)


def one_session(lab, program, doing="step()", settings=""):
    session = lab.session(lab.config(settings))
    program.do(doing)
    return session.stop()


def await_finalize(program, number=1):
    program.do(f"wait_for(lambda: {FINALIZED} == {number}, 'finalize {number}')")
