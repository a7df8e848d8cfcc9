from sieveops.bench import merges
from sieveops.bench.context_parallel import WORLD_SIZES, main


def last_rows(capsys, count):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-count:]]


def test_the_table_counts_both_collectives(capsys):
    main(["--batch", "1", "--context", "256"])
    rows = last_rows(capsys, len(WORLD_SIZES))
    offer, head = 2048 * 8, 512 * 2 + 16
    assert [(int(row[1]), int(row[5].replace(",", ""))) for row in rows] == [
        (ranks, (ranks - 1) * (offer + 128 // ranks * head)) for ranks in WORLD_SIZES
    ]


def test_the_merges_count_inputs_and_results(capsys):
    merges.main(["--rows", "2"])
    moved = [int(row[2].replace(",", "")) for row in last_rows(capsys, 2 * len(merges.PARTS))]
    assert moved == [2 * (parts + 1) * row for row in (16 * (512 * 2 + 4), 2048 * 8) for parts in merges.PARTS]
