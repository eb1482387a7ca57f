import json

import pytest
from typer.testing import CliRunner

from prefect_spot import Pool, SpotError
from prefect_spot.cli import app

HOUR, DAY = 3600, 86_400


@pytest.fixture
def pool_file(tmp_path):
    """Eight days in which east-a swings, east-b is steady, west-a is dear at first, and west-b has no stock."""
    prices = [(hour * HOUR, "east-a", 0.1 + hour % 2 / 5) for hour in range(8 * 24)]
    prices += [(0, "east-b", 0.2), (0, "west-a", 0.9), (DAY, "west-a", 0.4), (0, "west-b", 0.01)]
    stock = [(0, "east-a", 2), (2 * DAY, "east-a", 1), (0, "east-b", 1), (0, "west-a", 1), (0, "west-b", 0)]
    (tmp_path / "prices.csv").write_text(
        "time_s,zone,spot_usd_h,on_demand_usd_h\n" + "".join(f"{t},{z},{p},1\n" for t, z, p in prices)
    )
    (tmp_path / "stock.csv").write_text(
        "time_s,zone,capacity\n" + "".join(f"{t},{z},{n}\n" for t, z, n in stock)
    )

    def write(more=""):
        (tmp_path / "pool.yaml").write_text(
            f"backend: emulator\noptions: {{trace: stock.csv, prices: prices.csv}}\n{more}"
        )
        return str(tmp_path / "pool.yaml")

    return write


def advise(*arguments):
    return json.loads(
        CliRunner().invoke(app, ["advise", "--json", *arguments], catch_exceptions=False).stdout
    )


def test_offers_in_stock_are_ranked_by_price_per_core_hour_and_then_by_steadiness(pool_file):
    offers = advise("--pool", pool_file(), "--family", "large")["offers"]
    assert [offer["zone"] for offer in offers] == ["east-b", "east-a", "west-a"]
    assert [offer["usd_per_core_hour"] for offer in offers] == pytest.approx([0.05, 0.05, 0.1])
    assert [offer["entropy"] for offer in offers] == pytest.approx(
        [0, 7.39, 0], abs=0.01
    )  # 168 equal stretches
    assert [offer["highlighted"] for offer in offers] == [True, True, False]
    assert [offer["preemptions_per_hour"] for offer in offers] == pytest.approx([0, 1 / (2 * 24 + 6 * 24), 0])
    assert offers[0]["own_preemptions_per_hour"] is None


@pytest.mark.parametrize(
    ("flags", "types", "rows"),
    [
        ([], {"small", "medium", "large", "gpu"}, 12),
        (["--region", "EAST"], {"small", "medium", "large", "gpu"}, 8),
        (["--family", "small, gpu"], {"small", "gpu"}, 6),
        (["--mincpu", "2", "--maxmem", "8"], {"medium"}, 3),
        (["--maxcpu", "2", "--minmem", "5"], {"medium"}, 3),
        (["--limit", "1", "--cutoff", "0"], {"large"}, 1),
        (["--mincpu", "16"], set(), 0),
    ],
)
def test_the_filters_choose_the_rows(pool_file, flags, types, rows):
    offers = advise("--pool", pool_file(), *flags)["offers"]
    assert ({offer["machine_type"] for offer in offers}, len(offers)) == (types, rows)


def test_resolution_is_the_days_of_history(pool_file):
    [offer] = advise("--pool", pool_file(), "--region", "west", "--family", "small", "--resolution", "8")[
        "offers"
    ]
    assert offer["usd_per_core_hour"] == pytest.approx((0.9 + 7 * 0.4) / 8)


@pytest.mark.parametrize(
    ("fields", "elasticity", "price_range", "advice"),
    [
        ("zones: [east-b, west-b]\nmachine_types: [small]", "weak", [0.2, 0.2], "add east-a, west-a"),
        ("zones: [east-a, east-b]\nmachine_types: [small]", "medium", [0.1, 0.3], "add large"),
        ("max_price: 0.25\nfallback: false", "medium", [0.1, 0.4], "raise it to 0.4 or more"),
        ("", "strong", [0.1, 0.4], ""),
    ],
)
def test_a_pool_is_rated_with_its_price_range_and_what_to_change(
    pool_file, fields, elasticity, price_range, advice
):
    rating = advise("--pool", pool_file(fields))["pool"]
    assert (rating["elasticity"], rating["price_range_usd_h"]) == (elasticity, pytest.approx(price_range))
    assert advice in "".join(rating["advice"]) and bool(advice) == bool(rating["advice"])


def test_the_written_pool_is_strong_keeps_the_other_settings_and_overwrites_nothing(pool_file, tmp_path):
    weak, better = pool_file("zones: [west-b]\nmax_nodes: 7"), tmp_path / "better.yaml"
    advise("--pool", weak, "--write", str(better))
    assert Pool.from_file(better).max_nodes == 7
    assert advise("--pool", str(better))["pool"]["elasticity"] == "strong"
    with pytest.raises(SpotError, match="give the path of a new file"):
        advise("--write", str(better))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--family", "smal1"], 'did you mean "small"'),
        (["--mincpu", "64"], r"--mincpu \(64\) is above --maxcpu"),
    ],
)
def test_a_mistaken_filter_is_named(flags, message):
    with pytest.raises(SpotError, match=message):
        advise(*flags)


def test_with_no_pool_the_table_is_of_the_emulator():
    shown = CliRunner().invoke(app, ["advise"]).stdout
    assert "zone-c" in shown and "$0.0142" in shown and "the market is emulated" in shown
