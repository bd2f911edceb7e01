"""The lead's `verify`. No coder's files pass it alone."""

from django.utils.text import get_valid_filename, slugify

assert slugify("Jack & Jill went up") == "jack-jill-went-up"
assert slugify("Jack & Jill went up", separator=".") == "jack.jill.went.up"
assert slugify("Jack & Jill went up", max_length=10) == "jack-jill"
assert slugify("Jack & Jill went up", separator=".", max_length=10) == "jack.jill"
assert get_valid_filename("my long name.txt") == "my_long_name.txt"
assert get_valid_filename("my long name.txt", space="-") == "my-long-name.txt"
