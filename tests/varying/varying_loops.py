"""Python loops whose tensors grow or shrink. Each takes `xs` of shape (length, 4), and a weight of shape (4, 4)."""

import torch
import torch.nn.functional as F


def cat_onto_a_carry(xs, w):
    keys, h = xs[:2], xs[0]
    for x in xs:
        keys = torch.cat([keys, (x + h @ w).tanh()[None]])
        h = (keys @ x).softmax(0) @ keys
    return h, keys


def from_one_row(xs, w):
    rows = xs[:1]
    for x in xs:
        rows = torch.cat([rows, (rows.mean(0, keepdim=True) @ w + x).tanh()])
    return rows


def from_no_row(xs, w):
    rows = xs[:0]
    for x in xs:
        rows = torch.cat([rows, (rows.sum(0, keepdim=True) @ w + x).tanh()])
    return rows


def from_torch_empty(xs, w):
    rows = torch.empty(0, dtype=xs.dtype, device=xs.device)
    for x in xs:
        rows = torch.cat([rows, (x @ w)[None]]) * 0.9
    return rows


def at_the_front_along_columns(xs, w):
    columns = w[:, :2]
    for x in xs:
        columns = torch.cat([(columns[:, -1] * x).sin()[:, None], columns], 1)
    return columns


def at_two_rates(xs, w):
    slow, fast = xs[:2], xs[:3]
    for x in xs:
        slow = torch.cat([slow, (fast[-2:].sum(0) @ w).tanh()[None]])
        fast = torch.cat([fast, slow[-2:] * x])
    return slow, fast


def along_two_dimensions(xs, w):
    table = w[:2, :2]
    for x in xs:
        table = F.pad(table, (0, 1, 0, 1), value=0.5) * x[0].cos() + table.mean()
    return table


def sliding_window(xs, w):
    window, total = xs[:1], xs[0]
    for x in xs:
        window = torch.cat([window, (x @ w)[None]])[-7:]
        total = total * 0.5 + window.amax(0) + window[0]
    return window, total


def cropped_context(xs, w):
    rows = xs[:2]
    for x in xs:
        context = rows if rows.size(0) <= 5 else rows[-5:]
        rows = torch.cat([rows, (context.sum(0) @ w + x).tanh()[None]])
    return rows


def size_in_arithmetic(xs, w):
    rows = xs[:2]
    for x in xs:
        n = rows.shape[0]
        weights = torch.arange(n, device=xs.device).to(xs.dtype) / n
        rows = torch.cat([rows, (weights @ rows @ w * n**-0.5 + x * (n % 3)).tanh()[None]])
    return rows


def causal_attention_over_all_rows(xs, w):
    rows = xs[:2]
    for x in xs:
        heads = (rows @ w)[None, None]
        mixed = F.scaled_dot_product_attention(heads, heads, rows[None, None], is_causal=True)
        rows = torch.cat([rows, (mixed[0, 0, -1] + x).tanh()[None]])
    return rows


def cat_under_an_if(xs, w):
    kept = xs[:0]
    for x in xs:
        if x.sum() > 0:
            kept = torch.cat([kept, (x @ w + kept.sum(0)).tanh()[None]])
    return kept


def break_before_the_cat(xs, w):
    rows = xs[:2]
    for _ in range(150):
        new = (rows[-2:].sum(0) @ w).sin()
        if rows.shape[0] > 3 * len(xs) + new[0]:
            break
        rows = torch.cat([rows, new[None]])
    return rows


def while_it_is_short(xs, w):
    rows = xs[:2]
    while rows.shape[0] < 80:
        rows = torch.cat([rows, (rows[-1] @ w + rows[0]).sin()[None] * 0.5])
    return rows


def prefix_by_the_index(xs, w):
    h = xs[0]
    for t in range(len(xs)):
        h = (h @ w + xs[:t].sum(0) + xs[t:].mean(0)).tanh()
    return h


def prefix_of_what_it_fills(xs, w):
    out = torch.zeros_like(xs)
    for t in range(len(xs)):
        scores = out[: t + 1].clone() @ xs[t] + torch.arange(t + 1, device=xs.device)
        out[t] = (scores.softmax(0) @ xs[: t + 1]) @ w
    return out


def drops_the_first_row(xs, w):
    rest, h = xs, xs[0]
    while len(rest) > 0:
        h, rest = (h @ w + rest[0] + rest.mean(0)).tanh(), rest[1:]
    return h, rest


def filters_its_rows(xs, w):
    rows, total = xs, xs[0]
    for t in range(12):
        rows = rows[rows[:, t % 4] > -1.0]
        total = total + rows.sum(0) + len(rows)
        rows = (rows @ w).tanh() * 1.5
    return rows, total


def selection_in_a_product(xs, w):
    h = xs[0]
    for x in xs:
        near = xs[xs @ x > 1]
        h = (h @ w + (near.T @ near) @ x * 0.1).tanh()
    return h


def positions_of_a_mask(xs, w):
    h = xs[0]
    for x in xs:
        rows, columns = torch.where(xs * x > 0.5)
        h = h.index_add(0, columns, xs[rows, columns] * rows).tanh() @ w
    return h


def appends_a_selection(xs, w):
    found = xs[0, :0]
    for x in xs:
        found = torch.cat([found, (x @ w)[x > 0]])
    return found


def grows_in_an_inner_loop(xs, w):
    rows = xs[:2]
    for x in xs:
        for j in range(3):
            rows = torch.cat([rows, (rows.mean(0) @ w + x * j).tanh()[None]])
    return rows


def walks_what_has_grown(xs, w):
    rows = xs[:2]
    for x in xs:
        h = x
        for row in rows:
            h = (h @ w + row).tanh()
        rows = torch.cat([rows, h[None]])
    return rows


def greedy_suppression(xs, w):
    kept, order = [], xs[:, 0].argsort(descending=True)
    while order.numel() > 0:
        best = order[0]
        kept.append(best)
        order = order[1:]
        order = order[xs[order] @ xs[best] <= 0.8]
    return xs[torch.stack(kept)] @ w


def stacks_its_list(xs, w):
    ys = [xs[0]]
    for x in xs:
        memory = torch.stack(ys)
        ys.append(((memory @ x).softmax(0) @ memory @ w + x).tanh())
    return torch.stack(ys)


def cats_its_list_after_the_append(xs, w):
    ys, h = [], xs[0]
    for x in xs:
        ys.append((h @ w + x).tanh()[None])
        h = torch.cat(ys).mean(0)
    return h, torch.cat(ys)


def appends_and_grows_until_a_break(xs, w):
    cache, ys = xs[:2], []
    for _ in range(100):
        y = (cache.mean(0) @ w + cache[-1]).sin()
        cache = torch.cat([cache, y[None]])
        ys.append(y)
        if len(cache) + y[0] > 6 * len(xs):
            break
    return torch.stack(ys)


def emits_in_an_inner_while(xs, w):
    h, emitted = xs[0], [xs[0]]
    for x in xs:
        count = 0
        while count < 4 and (h @ x) > -0.2:
            h = (h @ w - x).tanh()
            emitted.append(h)
            count += 1
    return torch.stack(emitted)


def appends_rows_of_varying_number(xs, w):
    found = []
    for x in xs:
        found.append(xs[xs @ x > 1] @ w)
    return torch.cat(found)


def falling_batch(xs, w):
    sizes = [5, 5, 4, 4, 4, 3, 2, 2, 2, 1, 1, 1]
    data = xs.repeat(4, 1)[: sum(sizes)]
    h, outputs = xs[:5], []
    for x in data.split(sizes):
        h = (x + h[: len(x)] @ w).tanh()
        outputs.append(h)
    return torch.cat(outputs), h


def falling_batch_by_offsets(xs, w):
    data, h, start = xs.repeat(4, 1), xs[:5], 0
    for size in [5, 5, 4, 4, 4, 3, 2, 2, 2, 1, 1, 1]:
        active = (data[start : start + size] + h[:size] @ w).tanh()
        h, start = torch.cat([active, h[size:]]), start + size
    return h


def keeps_the_rows_from_before(xs, w):
    rows = before = xs[:2]
    for x in xs:
        before, rows = rows, torch.cat([rows, (before.sum(0) @ w + x).tanh()[None]])
    return before, rows


def branches_off_one_prefix(xs, w):
    rows, total = xs[:2], xs[0]
    for x in xs:
        tried, rows = torch.cat([rows, -x[None]]), torch.cat([rows, (x @ w)[None]])
        total = total + tried.prod(0).tanh() + rows[-1]
    return rows, total


def writes_into_what_grows(xs, w):
    rows = xs[:2].clone()
    for x in xs:
        rows = torch.cat([rows, (x @ w)[None]])
        rows[0] += rows[-2]
        rows[1:] *= 0.9
    return rows


def grows_and_falls_back(xs, w):
    stack = xs[:0]
    for x in xs:
        if x[0] < 0 and len(stack) > 0:  # noqa: SIM108
            stack = stack[:-1] + stack[-1] @ w
        else:
            stack = torch.cat([stack, x[None]])
    return stack


def reorders_its_beams(xs, w):
    beams = xs[:3, None]
    for x in xs:
        order = (beams.mean(1) @ x).argsort()
        beams = torch.cat([beams[order], (beams[order, -1] @ w).tanh()[:, None]], 1)
    return beams


def normalizes_over_its_rows(xs, w):
    rows = xs[:2]
    for x in xs:
        spread = rows.std(0) + rows.logsumexp(0) + rows.cumsum(0)[-1] + F.layer_norm(rows, (4,)).amin(0)
        rows = torch.cat([rows, (spread @ w + x).tanh()[None]])
    return rows


def sorts_its_rows(xs, w):
    best = xs[:1]
    for x in xs:
        best = torch.cat([best, (x @ w)[None]]).sort(0, descending=True).values[:5]
    return best


def asks_for_the_type_of_a_size(xs, w):
    rows = xs[:2]
    for x in xs:
        n = rows.shape[0]
        rows = torch.cat([rows, (x @ w)[None] * (n if isinstance(n, int) and type(n) is int else -1)])
    return rows


def changes_its_layout(xs, w):
    rows, h = xs[:2], w
    for x in xs:
        flat = (h * 2).reshape(-1)
        flat += 1
        rows, h = torch.cat([rows, (flat[:4] + x)[None]]), (h * 0.9).T
    return rows, h


def grows_in_a_dict(xs, w):
    cache = {"layers": [xs[:1], xs[:2].T]}
    for x in xs:
        cache["layers"][0] = torch.cat([cache["layers"][0], (x @ w)[None]])
        cache["layers"][1] = torch.cat([cache["layers"][1], cache["layers"][0].mean(0)[:, None]], 1)
    return cache["layers"]


def walks_back_through_its_list(xs, w):
    score, pointers = xs[0], []
    for x in xs[1:]:
        score, came_from = (score[:, None] + w + x).max(0)
        pointers.append(came_from)
    path = [score.argmax().item()]
    for came_from in reversed(pointers):
        path.append(came_from[path[-1]].item())
    path.reverse()
    return score, torch.tensor(path)


def collects_numbers_under_an_if(xs, w):
    found = [0]
    for x in xs:
        if (x @ w).sum() > 0:
            found.append(x.argmax().item())
    return torch.tensor(found)


LOOPS = [value for value in list(globals().values()) if getattr(value, "__module__", None) == __name__]
