from dgpuread.table.stats import ScanStats, counted_once, total_stats


def test_a_total_has_each_shared_read_once():
    reads = [counted_once(ScanStats(bytes_read=10), name) for name in range(3)]
    parts = [*reads, ScanStats(bytes_read=1), reads[0] + reads[1], reads[0]]
    assert total_stats(parts) == sum(parts, ScanStats()) == total_stats(parts) + reads[2] == ScanStats(bytes_read=31)
    assert total_stats([]) == ScanStats()
