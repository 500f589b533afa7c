def test_it_races_on_each_number_of_rows(capsys):
    import classical

    classical.main(["logistic", "--rows", "1", "20", "--rounds", "1"])
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["logistic", "1"],
        ["logistic", "20"],
    ]
