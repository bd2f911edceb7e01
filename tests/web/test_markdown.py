"""The tree that the desk draws a reply from."""

from outlast.web.markdown import MAX_CHARACTERS, MAX_DEPTH, parse


def walk(nodes, depth=0):
    for node in nodes:
        if not isinstance(node, str):
            yield node, depth
            yield from walk(node.children, depth + 1)


def test_html_stays_text_and_only_addresses_of_the_web_are_links():
    text = "<script>x</script> [a](HTTPS://a.example) [b](/api/x) [c](//b.example) [d](data:,) ![e](http://c.example)"
    [paragraph] = parse(text)
    assert paragraph.children[0] == "<script>x</script> "
    links = [node.attributes["href"] for node, _ in walk([paragraph]) if "href" in node.attributes]
    assert links == ["HTTPS://a.example", "http://c.example"]


def test_lists_tables_and_code_keep_their_shape():
    ordered, table, code = parse("3. x\r\n4. y\r\n\r\n|a|\r\n|-:|\r\n|1|\r\n\r\n```py\r\n  *z*\r\n```")
    assert (ordered.attributes, [item.children for item in ordered.children]) == (
        {"start": "3"},
        [["x"], ["y"]],
    )
    assert [node.attributes for node, _ in walk([table]) if node.tag == "td"] == [{"align": "right"}]
    assert (code.tag, code.children) == ("pre", ["  *z*"])


def test_depth_and_length_are_bounded():
    assert max(depth for _, depth in walk(parse("*a " * 2000 + "b* " * 2000))) <= MAX_DEPTH
    assert parse("x" * (MAX_CHARACTERS + 1)) is None
