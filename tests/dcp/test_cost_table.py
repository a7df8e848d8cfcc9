from sieveops.bench.context_parallel import WORLD_SIZES, main


def test_the_table_counts_both_collectives(capsys):
    main(["--batch", "1", "--context", "256"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-len(WORLD_SIZES) :]]
    offer, head = 2048 * 8, 512 * 2 + 16
    assert [(int(row[1]), int(row[5].replace(",", ""))) for row in rows] == [
        (ranks, (ranks - 1) * (offer + 128 // ranks * head)) for ranks in WORLD_SIZES
    ]
