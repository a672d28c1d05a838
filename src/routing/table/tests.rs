use super::*;

type Pairs = Result<Vec<(String, u64)>, String>;

fn lookup(form: &str) -> Pairs {
    let mut pairs = Vec::new();
    let doubt = read_lookup(form.as_bytes(), |row| {
        pairs.push((row.key.to_owned(), row.number));
        Ok(())
    })?;
    doubt.map_or(Ok(pairs), Err)
}

fn sample(form: &str, is_table: bool) -> Pairs {
    let mut pairs = Vec::new();
    read_sample(form.as_bytes(), is_table, |row| {
        pairs.push((row.key.to_owned(), row.number));
        Ok(())
    })?;
    Ok(pairs)
}

fn pairs(form: &str) -> Vec<(String, u64)> {
    sample(form, true).unwrap_or_else(|error| panic!("{form}: {error}"))
}

#[test]
fn spreadsheet_forms_read_as_the_clean_one() {
    for form in [
        "007,1\nm-2,3",
        "# m-1,2\n007,1\n#gone\n# m-3,9\nm-2,3",
        "\u{feff}key;partition\r\n007;1\r\n;\r\nm-2;3\r\n",
        "Big merchants,,\n\nMerchant,Partition,\n\"007\", 1,\nm-2,3.0,\n",
        "partition\tkey\n1\t007\n3\tm-2\n",
        "sep=;\nkey;partition\n007;1\nm-2;3",
        "007,1\rm-2,3\r",
        "note,key,,partition\nbig,007,,1\n,m-2,,3\n",
        "partition_key,partition,note\n007,1,big\nm-2,3,\n",
    ] {
        assert_eq!(
            lookup(form).unwrap(),
            [("007".into(), 1), ("m-2".into(), 3)],
            "{form}"
        );
    }
}

#[test]
fn a_key_that_looks_like_a_total_is_a_key() {
    assert_eq!(lookup("a,1\nTotal,2\nconsumer-7,3\n").unwrap().len(), 3);
}

#[test]
fn doubtful_files_name_the_line() {
    for (form, message) in [
        ("a,1\r\n\r\nb,x\r\n", "line 3: the partition \"x\""),
        ("a,one\nb,2\n", "line 1: the partition \"one\""),
        ("a\nb,2\n", "line 1: expected a key"),
        ("\n", "the file is empty"),
        (
            "partition,key\n0, \"m-1\"\n",
            "line 2: the key \"\\\"m-1\\\"\" has a space before",
        ),
        ("=\"007\",1\n", "formula"),
        ("'007,1\n", "apostrophe"),
        ("“m-1”,1\n", "curly quotes"),
        (
            "a,1\n\u{feff}b,2\n",
            "line 2: the key \"\\u{feff}b\" has an invisible",
        ),
        (
            "a,1\nb,2\nTotal,3\n",
            "line 3: \"Total\" looks like a total",
        ),
        ("a;1\nb;2;3\n", "line 2: expected two cells"),
        (
            "9.0072E+15,1\n",
            "line 1: the key \"9.0072E+15\" looks rounded",
        ),
    ] {
        let error = lookup(form).unwrap_err();
        assert!(error.contains(message), "{form}: {error}");
    }
}
#[test]
fn exports_of_one_column_give_their_keys() {
    for form in [
        "order-1\norder-2",
        "\"key\"\n\"order-1\"\n\"order-2\"\n",
        "order_id\r\norder-1\r\norder-2\r\n",
        "key,\norder-1,\norder-2,\n",
        "Orders of May\n\nnote;Order ID\nbig;order-1\n;order-2\n",
        "key\norder-1\n# order-9\norder-2\n",
    ] {
        assert_eq!(
            pairs(form),
            [("order-1".into(), 1), ("order-2".into(), 1)],
            "{form}"
        );
    }
    assert_eq!(pairs("key\n\"Doe, Jo\"\n"), [("Doe, Jo".into(), 1)]);
}

#[test]
fn counts_are_read_with_their_thousands_separators() {
    for form in [
        "order-1,12500",
        "key,count\norder-1,\"12,500\"\n",
        "order_id;events;note\norder-1;12 500;big\n",
        "Row Labels,Count of id\norder-1,12500\n",
        "cnt\tkey\n12'500\torder-1",
    ] {
        assert_eq!(pairs(form), [("order-1".into(), 12_500)], "{form}");
    }
}

#[test]
fn what_could_be_read_in_two_ways_is_refused() {
    for (form, message) in [
        (
            "key,count\norder-1,12.500\n",
            "line 2: the count \"12.500\"",
        ),
        (
            "key,amount\norder-1,7\n",
            "the column \"amount\" holds numbers",
        ),
        (
            "merchant\nm-1\nm-2\n",
            "line 1: \"merchant\" could be a header",
        ),
        (
            "key,old count,new count\na,1,2\n",
            "both \"old count\" and \"new count\"",
        ),
        (
            "a,1\nb,2\nTotal,3\n",
            "line 3: \"Total\" looks like a total",
        ),
        ("id,events\n\na,x\n", "line 3: the count \"x\""),
    ] {
        let error = sample(form, true).unwrap_err();
        assert!(error.contains(message), "{form}: {error}");
    }
}

#[test]
fn lines_with_counts_are_never_taken_for_keys() {
    assert_eq!(
        sample("order-1\t9000\n", false).unwrap(),
        [("order-1".into(), 9000)]
    );
    for form in [
        "order-1,9000\norder-2,1\n",
        "   9000 order-1\n      1 order-2\n",
        "key,count\na,1\n",
    ] {
        assert!(
            sample(form, false)
                .unwrap_err()
                .contains("could be a key with its count"),
            "{form}"
        );
    }
    assert_eq!(
        sample("key\nshop 1\n", false).unwrap(),
        [("shop 1".into(), 1)]
    );
    assert_eq!(
        sample("Doe, Jo\n7\n", false).unwrap(),
        [("Doe, Jo".into(), 1), ("7".into(), 1)]
    );
}
