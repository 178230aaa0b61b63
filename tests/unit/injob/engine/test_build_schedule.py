"""A builder's schedule, run against a clock with no process."""

import random

import pytest

from mapdoctor.injob.engine.plan.build_schedule import BuildSchedule, direct_jobs, weights_of
from mapdoctor.injob.engine.plan.builds import Build, ReadAndWrite, ReadFiles, WriteJob


def simulate(seconds, sizes, workers, deaths=0.0, seed=0):
    """The time taken, and the number of tasks. `seconds` and `sizes` have a list for each job."""
    schedule, draw = BuildSchedule(weights_of(sizes), workers, [()] * len(sizes)), random.Random(seed)
    running, read, written, now, tasks = {}, [], [], 0.0, 0  # running: a worker's job, files and when the first ends
    while not schedule.is_done:
        for worker in set(range(workers)) - set(running):
            while assignment := schedule.assign(worker, now):
                task, tasks = assignment.task, tasks + 1
                if isinstance(task, ReadFiles):
                    if assignment.victim is not None:
                        job, files, end = running[assignment.victim]
                        running[assignment.victim] = job, range(files.start, task.files.start), end
                    running[worker] = task.index, task.files, now + seconds[task.index][task.files[0]]
                    break
                assert sum(job == task.index for job, _ in read) == len(sizes[task.index])
                written.append(task.index)
                schedule.ended(worker, finished_job=True)
        if not running:
            continue
        worker = min(running, key=lambda each: running[each][2])
        job, files, end = running[worker]
        if end > now + 0.1 and len(running) < workers:
            now += 0.1
            continue
        now, dies = end, draw.random() < deaths
        if not dies:
            read.append((job, files[0]))
            schedule.file_read(worker, files[0], now)
            schedule.saved(job, files[:1])
        if dies or len(files) == 1:
            del running[worker]
            schedule.ended(worker, finished_job=False)
        else:
            running[worker] = job, files[1:], now + seconds[job][files[1]]
    assert sorted(read) == [(job, file) for job, files in enumerate(sizes) for file in range(len(files))]
    assert sorted(written) == list(range(len(sizes)))
    return now, tasks


def jobs_of(values, count=8):
    return [values[job * len(values) // count : (job + 1) * len(values) // count] for job in range(count)]


SHAPES = {
    **{f"large from {at}": [0.1] * at + [1.54] * 8 + [0.1] * (56 - at) for at in (0, 20, 40, 56)},
    "growing": [1.12**number / 500 for number in range(64)],
    "a slow stretch of many files": [0.001] * 3000 + [0.2] * 100 + [0.001] * 900,
}


@pytest.mark.parametrize("sizes_are", ["true", "unknown", "equal"])
@pytest.mark.parametrize("shape", SHAPES)
def test_uneven_files_end_near_the_ideal(shape, sizes_are):
    seconds = SHAPES[shape]
    sizes = [{"true": int(each * 1e8), "unknown": None, "equal": 10**6}[sizes_are] for each in seconds]
    took, tasks = simulate(jobs_of(seconds), jobs_of(sizes), 8)
    assert took / max(sum(seconds) / 8, *seconds) < (1.1 if sizes_are == "true" else 1.3) and tasks < 250


@pytest.mark.parametrize("seed", range(30))
def test_each_file_is_read_once_and_before_its_job_is_written(seed):
    draw = random.Random(seed)
    seconds = [[draw.paretovariate(1.5) / 10 for _ in range(draw.randint(1, 60))] for _ in range(draw.randint(1, 5))]
    sizes = [[draw.choice([None, 0, int(each * 1e6)]) for each in job] for job in seconds]
    took, _ = simulate(seconds, sizes, len(seconds), deaths=0.1, seed=seed)
    assert took >= max(map(max, seconds))


def test_saved_files_are_not_read_and_a_job_that_is_ready_goes_first():
    schedule = BuildSchedule([[1, 1], [9, 9], [5, 5]], 3, [{0, 1}, {0}, ()], finished={2})
    tasks = [schedule.assign(worker, 0) for worker in range(3)]
    assert [each and each.task for each in tasks] == [WriteJob(0), ReadFiles(1, files=range(1, 2)), None]


def test_a_job_that_must_stay_whole_is_read_no_further():
    schedule = BuildSchedule([[9, 8, 7], [1]], 2, [(), ()])
    assert [schedule.assign(worker, 0).task.index for worker in range(2)] == [0, 0]
    assert schedule.keep_whole(0) == [0, 1]
    for worker in range(2):
        schedule.ended(worker, finished_job=False)
    assert [schedule.assign(worker, 1).task for worker in range(2)] == [Build(0), ReadFiles(1, files=range(1))]


def test_fewer_files_are_read_at_once_after_memory_ran_out():
    schedule = BuildSchedule([[5, 5]] * 4, 4, [()] * 4)
    schedule.ran_out_of_memory()
    assert [bool(schedule.assign(worker, 0)) for worker in range(4)] == [True, True, False, False]


def test_only_jobs_that_others_can_help_with_are_written_twice():
    assert direct_jobs([[1e8, 1e8], [1e8, 1.2e8]]) == {0, 1}
    assert direct_jobs([[1e8, 1e8], [9e8, 9e8], [20e8], [1e8, 1e8]]) == {0, 2, 3}
    assert direct_jobs([[1e3, 1e3], [1e3, 1e3]]) == set()


def test_a_direct_job_is_cut_only_once_that_pays_for_writing_it_again():
    schedule = BuildSchedule([[1e8] * 4, [1e8]], 2, [(), ()], finished={1}, direct={0})
    assert schedule.assign(0, 0).task == ReadAndWrite(0, files=range(4))
    schedule.file_read(0, 0, 1)  # but not saved, since the writer holds its row back
    assert schedule.assign(1, 2) is None
    assert schedule.assign(1, 20) == (ReadFiles(0, files=range(3, 4)), 0)
    for worker, file in [(1, 3), (0, 1), (0, 2)]:
        schedule.file_read(worker, file, 21)
    schedule.saved(0, range(3, 4))
    for worker in range(2):
        schedule.ended(worker, finished_job=False)
    assert {schedule.assign(worker, 22).task.files for worker in range(2)} < {range(n, n + 1) for n in range(3)}
