"""Tables and comparisons that the tests of queries share."""

import datetime

from devkit.search import parse_json
from harness import select_rows
from pymysql.constants import FIELD_TYPE

FILM_TABLES = """
    CREATE TABLE film (id INT PRIMARY KEY, title VARCHAR(40) NOT NULL, genre VARCHAR(20));
    CREATE TABLE rental (id INT PRIMARY KEY, film_id INT, price DECIMAL(6,2));
    INSERT INTO film VALUES (1, 'Alien', 'horror'), (2, 'Brazil', 'comedy'), (3, 'Clue', 'comedy');
    INSERT INTO rental VALUES (10, 1, 2.50), (11, 1, 3.00), (12, 2, 1.25)"""
# The result has a row for each film, and looks up the rentals.
RENTAL_COUNT_QUERY = (
    "SELECT f.id, f.title, (SELECT COUNT(*) FROM rental r WHERE r.film_id = f.id) AS rental_count FROM film f"
)
# The result has a row for each group.
REVENUE_QUERY = (
    "SELECT f.genre, COUNT(*) AS rental_count, SUM(r.price) AS revenue, MAX(r.price) AS max_price\n"
    "FROM film f JOIN rental r ON r.film_id = f.id GROUP BY f.genre"
)
FILM_CHANGES = """
    INSERT INTO film VALUES (4, 'Dune', 'fantasy'); INSERT INTO rental VALUES (13, 4, 9.99), (14, 3, 0.50);
    UPDATE rental SET film_id = 2 WHERE id = 11; UPDATE film SET genre = 'satire' WHERE id = 2; DELETE FROM film WHERE id = 1"""


def build_route(query, target="result", **settings):
    return {"query": query, "target": target, **settings}


def select_result(session, query):
    return sorted(session(query), key=repr)


def select_documents(session, query, key):
    """Returns the rows of `query` as documents, by the text of their column `key`."""

    def convert_value(value, field_type):
        if value is not None and field_type == FIELD_TYPE.JSON:
            return parse_json(value)
        return value.isoformat() if isinstance(value, datetime.date) else value

    with session.connection.cursor() as cursor:
        cursor.execute(query)
        fields = cursor.description
        rows = cursor.fetchall()
    documents = [{field[0]: convert_value(row[index], field[1]) for index, field in enumerate(fields)} for row in rows]
    return {str(document[key]): document for document in documents}


def wait_until_table_equals(pipeline, source_database, target_database, query, table="result"):
    """Waits until the columns of `table` that `query` selects have the rows of `query`."""
    with source_database.connection.cursor() as cursor:
        cursor.execute(query)
        columns = ", ".join(f"`{field[0]}`" for field in cursor.description)
    expected = select_result(source_database, query)
    pipeline.wait_until_equal(lambda: select_rows(target_database, table, columns), expected, timeout_seconds=20)
