"""Text files as people save them."""

import gzip
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from mf_triton import read_ratings
from mf_triton.data import encoding, sources
from mf_triton.data.readers import read_roles
from mf_triton.errors import DataWarning, UserError

CLEAN = [("1", "0042", 4.5), ("1", "42", 0.0), ("NA", "null", -2.0)]
BODY = "1,0042,4.5\n1,42,0\nNA,null,-2\n"
HEADED = "user,item,rating\n" + BODY


def rows_of(source, **options):
    return [tuple(row.values()) for row in read_ratings(source, **options).to_arrow().to_pylist()]


def read(content, **options):
    Path("r.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return rows_of("r.txt", **options)


FORMS = {
    "no header": BODY,
    "header": HEADED,
    "no last newline": BODY[:-1],
    "tabs": BODY.replace(",", "\t"),
    "colons": BODY.replace(",", "::").replace("\n", "::970000001\n"),
    "pipes": HEADED.replace(",", "|"),
    "runs of spaces": "  1 0042   4.5 \n1\t42 0\nNA  null -2\n",
    "decimal commas": BODY.replace(",", ";").replace(".", ","),
    "quoted decimal comma": HEADED.replace("4.5", '"4,5"'),
    "bom": "\ufeff" + HEADED,
    "bom without header": "\ufeff" + BODY,
    "mixed line ends": "1,0042,4.5\r1,42,0\r\nNA,null,-2\n",
    "all quoted": '"User-ID";"ISBN";"Book-Rating"\n'
    '"1";"0042";"4.5"\n"1";"42";"0"\n"NA";"null";"-2"\n',
    "padded": HEADED.replace(",", " , "),
    "empty rows": "\n\n" + HEADED.replace("\n", "\n\n,,\n  \n"),
    "trailing delimiter": HEADED.replace("\n", ",\n"),
    "trailing delimiter below": "user,item,rating\n" + BODY.replace("\n", ",\n"),
    "other order and case": "Rating,note,MovieID,User Id\n4.5,,0042,1\n0,x,42,1\n-2,,null,NA\n",
    "index column": ",user,item,rating\n0,1,0042,4.5\n1,1,42,0\n2,NA,null,-2\n",
    "title": "Ratings of 2024, by user\nExported today\n\n" + HEADED,
    "title padded by a spreadsheet": "My ratings,,\n,,\n" + HEADED,
    "title of role words": "User movie ratings\n" + BODY,
    "title of one word": "Ratings\n" + BODY,
    "title with a comma": "My ratings, exported in May\n" + BODY,
    "comment of role words": "# Movie user ratings\n" + BODY.replace(",", " "),
    "row commented out": BODY + "# 1,3,4\n",
    "comments": "# user and item ratings\n% more\n" + BODY,
    "commented header": "# item user rating\n0042 1 4.5\n42 1 0\nnull NA -2\n",
    "excel hint": "sep=;\n" + HEADED.replace(",", ";"),
    "recbole": "item_id:token\tuser_id:token\trating:float\n0042\t1\t4.5\n42\t1\t0\nnull\tNA\t-2\n",
    "review text": 'user,item,rating,text\n1,0042,4.5,"Good,\n""very"" good"\n'
    '1,42,0,5" disk\nNA,null,-2,\n',
    "json lines": "".join(
        json.dumps({"overall": r, "asin": i, "x": [1], "reviewerID": u}) + "\n" for u, i, r in CLEAN
    ),
}


@pytest.mark.parametrize("block", [7, sources.BLOCK])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(form, block, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", block)
    assert read(FORMS[form]) == CLEAN


def test_archives():
    assert read(gzip.compress(HEADED.encode())) == CLEAN
    with zipfile.ZipFile("r.zip", "w") as archive:
        for name in ("ml/movies.csv", "__MACOSX/ml/._ratings.csv", "ml/ratings.csv"):
            archive.writestr(name, HEADED if name == "ml/ratings.csv" else "other")
    assert rows_of("r.zip") == CLEAN
    with pytest.raises(UserError, match="truncated"):
        read(gzip.compress(HEADED.encode())[:-12])


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_with_any_byte_damaged_is_read_right_or_refused(method):
    with zipfile.ZipFile("r.zip", "w", method) as archive:
        archive.writestr("r.csv", HEADED)
    whole = Path("r.zip").read_bytes()
    assert read(whole) == CLEAN
    for at in range(len(whole)):
        with suppress(UserError):
            assert read(whole[:at] + b"\xff" + whole[at + 1 :]) == CLEAN


def test_want_of_memory_is_not_blamed_on_the_archive(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(gzip.GzipFile, "readinto", exhausted)
    with pytest.raises(MemoryError):
        read(gzip.compress(HEADED.encode()))


def test_the_user_names_or_numbers_the_columns():
    assert (
        read("b,a,c\n0042,1,4.5\n", user_column="a", item_column="B", rating_column="c")
        == CLEAN[:1]
    )
    assert read("0042,1,4.5\n", user_column=2, item_column=1) == CLEAN[:1]
    with pytest.raises(UserError, match="no user column.*b, a, c.*dataset.user_column"):
        read("b,a,c\n0042,1,4.5\n")
    with pytest.raises(UserError, match="two columns called rating"):
        read("user,item,rating,rating\n1,2,3,4\n")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_named_by_the_user(encoding):
    content = ("1,2,3\n" * 3 + "é,2,4\n").encode(encoding)
    with pytest.raises(UserError, match="dataset.encoding"):
        read(content)
    assert read(content, encoding=encoding)[-1] == ("é", "2", 4)


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("depth", [0, 1, 5000])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,3,", "rating field is empty"),
        ("1,3,NaN", "rating field is 'NaN'"),
        ("1,3,-inf", "rating field is '-inf'"),
        ("1,3,1e30", "rating field is '1e30'"),
        ("1,3,good", "rating field is 'good'"),
        ('1,3,"1,234"', "rating field is '1,234'"),
        ("1,3", "2 fields.*rating field is missing"),
        ("1,3,4,5", "4 fields"),
        (",3,4", "user field is empty"),
        ("1," + "x" * 1025 + ",4", "item id has 1,025 bytes"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_row_is_named_or_skipped_and_counted(row, cause, depth, quote, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", 4096)
    content = "".join(f"{quote}{n}{quote},2,4\n\n" for n in range(depth)) + f"{row}\n2,3,5\n3,3,5\n"
    with pytest.raises(UserError, match=rf"r\.txt, line {2 * depth + 1}: .*{cause}"):
        read(content)
    with pytest.warns(DataWarning, match="Skipped 1 bad"):
        assert len(read(content, bad_rows="skip")) == depth + 2


@pytest.mark.parametrize("rest", ["", "3,4,5\n", '3,4,5\n4,"5,1\n'])
def test_a_stray_quote_does_not_swallow_rows(rest):
    with pytest.raises(UserError, match="line 2: a quote"):
        read('1,2,3\n2,"3,4\n' + rest)


def test_quotes_inside_fields():
    assert read('user,item,rating\n1,",x"y",4\n') == [("1", '",x"y"', 4)]
    assert read('1\t"Weird Al" Live\t4\n"2"\t"a" \t5\n') == [
        ("1", '"Weird Al" Live', 4),
        ("2", "a", 5),
    ]
    with pytest.raises(UserError, match="line 2: a quote"):
        read('user;item;note;rating\n1;2;"good;3\n1;3;5" disk;5\n3;3;ok;1\n')


@pytest.mark.parametrize("rating", ["", "NaN"])
def test_a_bad_first_row_of_text_is_not_a_header(rating):
    with pytest.raises(UserError, match="line 1: the rating field"):
        read(f"alice,matrix,{rating}\nbob,up,4\n")


def test_pairs_without_ratings():
    Path("p.csv").write_text("#a,2\nb,3\n")
    assert read_roles("p.csv", ("user", "item")).user_ids.to_pylist() == ["#a", "b"]
    Path("p.csv").write_text("usr,prod\n1,3\n")
    with pytest.raises(UserError, match="no user column"):
        read_roles("p.csv", ("user", "item"))


@pytest.mark.parametrize("content", ["", "\n\n", "user,item,rating\n", "# nothing yet\n"])
def test_a_file_without_ratings(content):
    with pytest.raises(UserError, match="has no ratings"):
        read(content)


def test_limits_and_ranges():
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        read("1,2,3\n" + "x" * 3_000_000)
    with pytest.raises(UserError, match="line 3: the rating field is '-2'.*within 0 to 5"):
        read(BODY, min_rating=0, max_rating=5)
    with pytest.warns(DataWarning, match="look like ids or timestamps"):
        read("1,2,970000001,4\n1,3,970000002,5\n")
    with pytest.raises(UserError, match="does not exist. Did you mean r.txt"):
        read_ratings("r.tx")


def test_repeated_pairs():
    content = "a,x,1\nb,x,2\na,x,3\na,x,4\n"
    assert read(content) == [("b", "x", 2), ("a", "x", 4)]
    assert read_ratings("r.txt").duplicates == 2
    assert read(content, duplicates="first") == [("a", "x", 1), ("b", "x", 2)]
    with pytest.raises(UserError, match="2 ratings repeat.*user a and item x"):
        read(content, duplicates="error")


@pytest.mark.parametrize("delimiter", ["  ", ","])
def test_matrix_market(delimiter):
    content = "%%MatrixMarket matrix coordinate real general\n% c\n9 9 2\n"
    content += f"2{delimiter}1{delimiter}4\n3{delimiter}1{delimiter}5\n"
    assert read(content) == [("2", "1", 4), ("3", "1", 5)]
    with pytest.raises(UserError, match="promises 3 entries but has 2"):
        read(content.replace("9 9 2", "9 9 3"))
    with pytest.raises(UserError, match="general"):
        read(content.replace("general", "symmetric"))


def test_json_keeps_long_ids_and_names_bad_lines():
    line = '{"user_id": 9007199254740993, "parent_asin": "B0", "rating": 5}\n'
    assert read(line) == [("9007199254740993", "B0", 5)]
    with pytest.raises(UserError, match="line 2: it is not a JSON object"):
        read(line + line[:20])


@pytest.mark.parametrize("block", [7, sources.BLOCK])
@pytest.mark.parametrize("delimiter", [",", "::", " ", "¦"])
def test_quoted_ids_keep_what_is_in_them(delimiter, block, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", block)
    content = f'"a{delimiter}b"{delimiter} "c  ""d"""{delimiter}4\n'
    assert read(content, delimiter=delimiter) == [(f"a{delimiter}b", 'c  "d"', 4)]


@pytest.mark.parametrize("block", [7, sources.BLOCK])
def test_lines_are_counted_past_rows_of_several(block, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", block)
    content = 'user,item,text,rating\n1,2,"a\n\n# b",4\n# "note\n\n1,3,,5,\n1,4,"\n",x\n'
    with pytest.raises(UserError, match="line 8: the rating field is 'x'"):
        read(content)
    with pytest.warns(DataWarning, match="Skipped 1 bad"):
        assert read(content, bad_rows="skip") == [("1", "2", 4), ("1", "3", 5)]


def test_two_delimiters_that_fit_are_refused():
    with pytest.raises(UserError, match="both ';' and ','. Set dataset.delimiter"):
        read("a;b,c\nd;e,f\n", implicit=True)
    assert read("a;b;4,5\n", implicit=True) == [("a", "b", 1)]
    assert read("Lee, Ann\tUp\n", implicit=True) == [("Lee, Ann", "Up", 1)]


@pytest.mark.parametrize("odd", ["7", "007", "-1", "x", "1e3", str(2**25), str(2**32 + 7)])
def test_numbers_and_other_ids_share_one_numbering(odd, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK", 64)
    monkeypatch.setattr(encoding, "LOOKED_UP_FROM", 1)
    users = [str(n * 7 % 31) for n in range(100)]
    users.insert(40, odd)
    rows = [(user, str(at), 1) for at, user in enumerate(users)]
    assert read("".join(f"{user},{item},1\n" for user, item, _ in rows)) == rows
    assert read_ratings("r.txt").user_ids.to_pylist() == list(dict.fromkeys(users))
