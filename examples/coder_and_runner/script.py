"""The scripted model. Its first attempt has a real bug, and it fixes it only if the traceback comes back."""

from outlast.testing import ModelRequest

PROMPT = "Save the first 100 primes to primes.txt"

CODE = """```python
from itertools import count, islice

primes = list(islice((n for n in count(2) if all(n % d for d in range(2, n))), 100))
with open("primes.txt", "w") as file:
    file.write("\\n".join({lines}) + "\\n")
print(len(primes), "primes, up to", primes[-1])
```"""


def reply(request: ModelRequest) -> str:
    if request.turn == 0:
        return "I will find them by trial division.\n\n" + CODE.format(lines="primes")
    if "TypeError" in request.last_text:
        return "`join` takes strings, and I gave it numbers.\n\n" + CODE.format(lines="map(str, primes)")
    if "100 primes, up to 541" in request.last_text:
        return "primes.txt holds the first 100 primes, from 2 to 541. TERMINATE"
    raise ValueError(f"No reply is scripted for: {request.last_text}")


SCRIPT = reply
