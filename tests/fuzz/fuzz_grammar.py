"""What random programs are made of.

In a form, `$name` is an expression of that kind, `@name` a variable of that kind, and a line of
`...` a block. Every function has a variable of each kind, so any form fits anywhere.
"""

PARAMETERS = "x, y, n, m, a, b, d, s, q, o, p, f, it"

VARIABLES = {
    "tensor": ["x", "y"],
    "int": ["n", "m"],
    "list": ["a", "b"],
    "dict": ["d"],
    "set": ["s"],
    "deque": ["q"],
    "box": ["o", "p"],
    "function": ["f"],
    "iterator": ["it"],
}


def _forms(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(" ¦ ")]


# What an expression is, once it may nest no deeper.
LEAVES = {
    **VARIABLES,
    "int": _forms("n ¦ m ¦ n ¦ m ¦ 0 ¦ 1 ¦ 2 ¦ -1 ¦ 3 ¦ COUNT"),
    "index": _forms("0 ¦ -1 ¦ 1 ¦ n % 2"),
    "key": _forms("'k' ¦ 'j' ¦ 'k' ¦ 1 ¦ n % 3 ¦ (1, 'k') ¦ Colour.RED ¦ True"),
    "test": _forms("n > 1 ¦ m ¦ a ¦ True ¦ n < m ¦ n != 2"),
    "iterable": _forms("a ¦ b ¦ range(2) ¦ (n, m) ¦ range(n % 3)"),
    "real": _forms("RATE ¦ RATE ¦ 0.1"),
    "pairs": _forms("[(n, m)]"),
    "text": _forms("'k' ¦ 'ab'"),
    "any": _forms("n ¦ a ¦ x ¦ o ¦ None ¦ d ¦ 1.5"),
    "error": _forms("ValueError ¦ ValueError(n) ¦ KeyError('k') ¦ Trouble(m) ¦ StopIteration ¦ IndexError()"),
    "errors": _forms("Exception ¦ Exception ¦ Exception ¦ ValueError ¦ (LookupError, Trouble) ¦ ArithmeticError"),
    "manager": _forms("Manager(n) ¦ Manager(m, True) ¦ managed(a) ¦ paddle.no_grad() ¦ suppress(Exception)"),
}

EXPRESSIONS = {
    "int": _forms("""
        ($int + $int) ¦ ($int - $int) ¦ ($int * $int % 7) ¦ ($int // $int) ¦ (-$int) ¦ abs($int) ¦ ($int & 3)
        ($int if $test else $int) ¦ ($int or $int) ¦ ($int and $int) ¦ int($test) ¦ divmod($int, 3)[$index]
        len($list) ¦ len($dict) ¦ len($set) ¦ len($deque) ¦ len($text) ¦ len($box) ¦ int($int * 0.5) ¦ round($int / 3)
        $list[$index] ¦ @list[$int] ¦ @list.pop() ¦ $list.count($int) ¦ $list.index($int) ¦ @deque.popleft() ¦ q[$index]
        $dict[$key] ¦ $dict.get($key, $int) ¦ @dict.pop($key, $int) ¦ @dict.setdefault($key, $int) ¦ d.popitem()[1]
        sum($iterable) ¦ max($iterable, default=$int) ¦ min($int, $int) ¦ max($int, $int, key=$function)
        next($iterator, $int) ¦ next(it) ¦ reduce(operator.sub, $iterable, $int) ¦ operator.length_hint(it)
        $box.v ¦ $box.double ¦ $box.shared ¦ $box.bump($int) ¦ $box[$index] ¦ getattr($box, 'extra', $int) ¦ $box($int)
        $box.lazy ¦ Pair($int, $int).right ¦ Point($int).y ¦ Box.make($int).v ¦ int(Colour.RED + $int)
        $function($int) ¦ $function(*[$int]) ¦ $call ¦ $call ¦ $call ¦ pause($int) ¦ pause($int) ¦ give_up($int)
        $tensor.shape[0] ¦ len($tensor) ¦ int($tensor.sum()) ¦ $tensor.ndim ¦ int($tensor.flatten()[0].item())
        counter() ¦ SHARED[0] ¦ len(locals()) ¦ depth_of(sys.exception())
        int($real) ¦ round($real) ¦ NESTED[$index][$index] ¦ len(NESTED[0]) ¦ scaled($int) ¦ scaled(by=$int, v=$int)
        SLOTS.size ¦ SPACE.v ¦ vars($box).get('v') ¦ next(iter($set), 0) ¦ next(reversed($dict.values()), 0)
        super(Child, Child($int, a)).bump(1) ¦ attrgetter('v')($box) ¦ len($pairs) ¦ $pairs[$index][1] ¦ remember($int)
    """),
    "real": _forms("""
        ($real + $real) ¦ ($real * $int) ¦ ($int / $int) ¦ sum([$real, $int, 0.1]) ¦ max($real, $int) ¦ float($int)
        math.floor($real) ¦ abs($real) ¦ ($real % 2) ¦ float($tensor.sum())
    """),
    "pairs": _forms("""
        list($dict.items()) ¦ list(zip($iterable, $iterable)) ¦ sorted(enumerate($iterable), key=itemgetter(1))
    """),
    "test": _forms("""
        ($real < $int) ¦ (NESTED[0] is @list) ¦ (($key, $int) in $dict.items()) ¦ ($dict.keys() <= $dict.keys())
        ($int < $int) ¦ ($int == $int) ¦ ($int <= $int < $int) ¦ (not $test) ¦ ($test and $test) ¦ ($test or $test)
        ($int in $list) ¦ ($key in $dict) ¦ ($int in $set) ¦ ($int not in $iterable) ¦ ($int in $box)
        (@list is $list) ¦ (o is p) ¦ (x is y) ¦ (o.items is a) ¦ ($list == $list) ¦ ($list < $list) ¦ ($box == $box)
        ($dict == $dict) ¦ ($set <= $set) ¦ bool($box) ¦ bool($deque) ¦ hasattr($box, 'extra') ¦ ($any is None)
        bool($tensor.sum() > $int) ¦ any($iterable) ¦ all(v > $int for v in $iterable) ¦ isinstance($any, (int, Child))
    """),
    "tensor": _forms("""
        ($tensor + $tensor) ¦ ($tensor - $int) ¦ ($tensor * 0.5) ¦ (-$tensor) ¦ (@tensor * ($int % 3)) ¦ $tensor.abs()
        $tensor[:1] ¦ @tensor[::-1] ¦ @tensor[$index:] ¦ @tensor.reshape([-1, 2]) ¦ @tensor.detach() ¦ $tensor.clone()
        @tensor[$int].unsqueeze(0) ¦ paddle.concat([$tensor, $tensor])[:3] ¦ $tensor.sum(0, keepdim=True) ¦ $box.t
        paddle.full([$int % 3 + 1, 2], 2.0) ¦ paddle.gather($tensor, paddle.to_tensor([$int])) ¦ WEIGHT
        paddle.gather(@tensor, ROWS) ¦ paddle.gather(@tensor, ROWS) ¦ ($tensor if $test else $tensor) ¦ pause($tensor)
        ($tensor * $real).floor() ¦ paddle.stack(list(@tensor)) ¦ @tensor[: $int % 3 + 1] ¦ SPACE.t
        (paddle.rand([1, 2]) > 0.5).astype('float32') ¦ sum(row for row in @tensor).unsqueeze(0)
    """),
    "list": _forms("""
        [$int, $int] ¦ [] ¦ list($iterable) ¦ [*$iterable, $int][:5] ¦ $list[$index:] ¦ $list[::-1] ¦ $list.copy()
        ($list + $list)[:5] ¦ ([$int] * 2) ¦ sorted($iterable) ¦ sorted($iterable, key=$function, reverse=True)
        [v + $int for v in $iterable] ¦ [$int for n in $iterable if $test] ¦ [v * w for v in $iterable for w in (1, 2)]
        [g() for g in [lambda: v for v in $iterable]] ¦ $box.items ¦ SHARED ¦ pause($list) ¦ copy.copy($list)
        ($list if $test else $list) ¦ list($tensor.shape) ¦ [pause(v) for v in $iterable] ¦ list($guarded)
        NESTED[$index] ¦ SPACE.items ¦ $box.items ¦ list($set) ¦ [w for v, w in $pairs] ¦ [*$deque]
    """),
    "dict": _forms("""
        {$key: $int, $key: $int} ¦ {**$dict, $key: $int} ¦ dict($dict, j=$int) ¦ $dict.copy() ¦ ($dict | $dict) ¦ TABLE
        {v: $int for v in $iterable} ¦ dict(zip('kj', $iterable)) ¦ dict(enumerate($iterable)) ¦ OrderedDict($dict)
        defaultdict(int, $dict) ¦ dict.fromkeys($iterable, $int) ¦ keywords(k=$int, **{'j': $int}) ¦ Counter($iterable)
        dict($pairs) ¦ d ¦ d ¦ copy.copy($dict)
    """),
    "set": _forms("""
        {$int, $int} ¦ set($iterable) ¦ ($set | $set) ¦ ($set - $set) ¦ ($set & $set) ¦ {v % 3 for v in $iterable}
        $set.copy() ¦ $set.union($iterable) ¦ {8, 0, 16} ¦ {*$iterable}
    """),
    "deque": _forms("deque($iterable) ¦ deque($iterable, maxlen=2) ¦ q"),
    "box": _forms("""
        Box($int, $list) ¦ Child($int, $list) ¦ ($box + $int) ¦ ($int + $box) ¦ copy.copy($box) ¦ pause($box)
        ($box if $test else $box) ¦ o ¦ p
    """),
    "function": _forms("""
        (lambda v, f=f: v + $int) ¦ (lambda n, f=f: $int) ¦ abs ¦ partial(operator.add, $int) ¦ $box.bump ¦ $box ¦ pause
        $list.count ¦ partial(max, $int)
    """),
    "iterable": _forms("""
        $list ¦ $list ¦ $iterator ¦ $iterator ¦ $set ¦ $deque ¦ $dict.values() ¦ $box ¦ range($int % 4) ¦ ($int, $int)
        Pair($int, $int) ¦ Indexed($int) ¦ tuple($iterable)
    """),
    "iterator": _forms("""
        iter($iterable) ¦ reversed($list) ¦ map($function, $iterable) ¦ filter($function, $iterable) ¦ it
        (v + $int for v in $iterable) ¦ (v * w for v, w in zip($iterable, $iterable)) ¦ map(sum, enumerate($iterable))
        map(sum, zip($iterable, $iterable, strict=True)) ¦ (w for v, w in $dict.items()) ¦ reversed(Indexed($int))
        chain($iterable, $iterable) ¦ islice($iterable, 1, 3) ¦ islice(count($int), 2) ¦ islice(cycle($iterable), 3)
        accumulate($iterable) ¦ starmap(max, product($iterable, (0, 1))) ¦ map(sum, pairwise($iterable))
        repeat($int, 2) ¦ map(sum, zip_longest($iterable, $iterable, fillvalue=1)) ¦ Countdown($int)
        $generator ¦ $generator ¦ $generator ¦ keep($guarded) ¦ keep($guarded)
    """),
    "text": _forms("""
        f'{$simple}' ¦ f'{$simple!r:>4}|{m:03d}' ¦ str($int) ¦ repr($list) ¦ '-'.join(map(str, $iterable))
        ('%s %d' % ($text, $int)) ¦ $text.upper() ¦ $text[$index:] ¦ repr($box) ¦ type($iterator).__name__
    """),
    "any": _forms("""
        $int ¦ $int ¦ $list ¦ $tensor ¦ $tensor ¦ $dict ¦ $set ¦ $deque ¦ $box ¦ $text ¦ $test ¦ ($any, $any)
        {'k': $any} ¦ Point($int, $int) ¦ $iterator ¦ ($int / 4) ¦ sys.exception() ¦ enumerate($iterable)
        $real ¦ $pairs ¦ list($dict) ¦ [$list] * 2 ¦ (d.keys() - {'k'}) ¦ Trouble($int) ¦ vars(@box)
        zip(it, $iterator)
    """),
    "simple": _forms("n ¦ a ¦ o ¦ d ¦ m * 0.5"),
}
LEAVES["simple"] = EXPRESSIONS["simple"]

STATEMENTS = _forms("""
    @int = $int ¦ @int = $int ¦ @int += $int ¦ n, m = $int, $int ¦ n, m = $iterable ¦ n, *b = $iterable ¦ a, b = b, a
    @tensor = $tensor ¦ @tensor = $tensor ¦ @tensor += $tensor ¦ @list = $list ¦ d = $dict ¦ s = $set ¦ q = $deque
    @box = $box ¦ f = $function ¦ it = $iterator ¦ it = $iterator ¦ @box += $int ¦ log.append((m := $int) + m)
    log.append($any) ¦ log.append($any) ¦ log.append($any) ¦ log.append($int) ¦ log.append($tensor.clone())
    $list.append($int) ¦ @list.append($int) ¦ @list.extend(islice($iterable, 3)) ¦ @list += $list[:2] ¦ @list.reverse()
    @list[$index] = $int ¦ @list[$index] += $int ¦ del @list[$index] ¦ @list[1:] = $list[:3] ¦ @list.sort(key=abs)
    @list.insert($int, $int) ¦ @list.remove($int) ¦ @list.clear() ¦ @list.sort(key=$function)
    $dict[$key] = $int ¦ d[$key] = $int ¦ d[$key] += 1 ¦ del d[$key] ¦ d.update($dict) ¦ d |= $dict ¦ d.clear()
    s.add($int) ¦ s.discard($int) ¦ s.remove($int) ¦ s |= $set ¦ s -= $set ¦ s.update($iterable)
    q.append($int) ¦ q.appendleft($int) ¦ q.rotate($int) ¦ q.extend($list) ¦ q.pop()
    $box.v = $int ¦ @box.v += $int ¦ @box.double = $int ¦ @box.extra = $int ¦ del @box.extra ¦ @box.items = $list
    @box.t = $tensor ¦ @box[$index] = $int ¦ Box.shared = $int ¦ @box.shared = $int ¦ vars(@box)['v'] = $int
    COUNT = $int ¦ COUNT += 1 ¦ globals()['COUNT'] = $int ¦ SHARED[0] = $int
    @tensor.add_($tensor) ¦ $tensor.scale_(2.0) ¦ @tensor[$index] = float($int) ¦ @tensor[:1].zero_() ¦ @tensor[0] += 1
    NESTED[$index] = $list ¦ NESTED.reverse() ¦ SPACE.items = $list ¦ SPACE.v += $int ¦ SPACE.t = $tensor ¦ @list *= 1
    SLOTS.size = $int ¦ Child.shared = $int ¦ scaled.__defaults__ = ($int,) ¦ @box.__class__ = Child ¦ del m
    d.move_to_end($key) ¦ d.pop($key, 0); d[$key] = $int ¦ s ^= $set ¦ s.clear() ¦ s.pop() ¦ q.clear() ¦ q[0] = $int
    psdb.breakgraph() ¦ psdb.breakgraph() ¦ $call ¦ $call ¦ assert $test, $text ¦ if $test: psdb.fallback()
    if $test: raise $error ¦ if $test: raise $error from $error ¦ if $test: return $int ¦ if $test: raise
    log.append(drive(keep($guarded), $int)) ¦ log.append(drive($generator, $int)) ¦ log.append(sorted(locals()))
""")
IN_A_LOOP = _forms("if $test: break ¦ if $test: continue")
IN_A_HANDLER = _forms("raise ¦ raise $error ¦ raise $error from None ¦ log.append(lines_of(sys.exception()))")
IN_A_GENERATOR = _forms("yield $int ¦ yield $int ¦ n = (yield $int) or 0 ¦ log.append((yield from $iterable))")

# `log` grows with each turn and each call, so that every program ends.
_TURN = "    log.append(n)\n    if len(log) > 30: break\n    ...loop"
PROLOGUE = ["global COUNT", "log.append(0)", "if len(log) > 40: raise OverflowError"]

COMPOUNDS = [
    (
        "class Local(Box):\n    shared = 5\n    def bump(self, by):\n        return super().bump(by) + self.shared\n"
        "log.append(Local($int, a).bump($int))\no = Local($int, $list)"
    ),
    f"for key, n in $dict.items():\n{_TURN}",
    f"for y in @tensor.unsqueeze(1):\n{_TURN}",
    "if $test:\n    ...",
    "if $test:\n    ...\nelse:\n    ...",
    f"for n in $iterable:\n{_TURN}",
    f"for n in $iterable:\n{_TURN}\nelse:\n    ...",
    f"for m, n in enumerate($iterable):\n{_TURN}",
    f"for n, m in zip($iterable, $dict.values()):\n{_TURN}",
    f"while n < $int:\n    n += 1\n{_TURN}",
    "def f(m, f=f):\n    nonlocal n, x\n    ...function\n    return $int",
    (
        "match $any:\n    case 0 | 1 | None:\n        ...\n    case [int(n), *_] if $test:\n        ...\n"
        "    case {'k': int(m), **d}:\n        ...\n    case Box(n, items=b) | Point(n, b) if b:\n        b = [n]"
    ),
]
# A yield inside one of these makes the generator run code when it is finalised.
GUARDING = [
    "try:\n    ...\nexcept $errors as e:\n    log.append(describe(e))\n    ...handler",
    "try:\n    ...\nexcept Exception as e:\n    log.append(describe(e))",
    "try:\n    ...\nexcept $errors:\n    ...handler\nelse:\n    ...\nfinally:\n    ...",
    "try:\n    ...\n    raise $error\nexcept $errors:\n    ...handler",
    "try:\n    ...\nfinally:\n    ...",
    "try:\n    ...\nexcept $errors as e:\n    ...handler\nexcept BaseException:\n    raise",
    "with $manager:\n    ...",
    "with $manager, Manager($int, True) as m:\n    ...",
]
# Most statements at the top of a function are wrapped in this, so that one error does not end the program.
SHIELD = "try:\n    ...one\nexcept Exception as e:\n    log.append(describe(e))"
