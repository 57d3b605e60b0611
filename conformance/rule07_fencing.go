package conformance

import "slices"

// The contention cases of rule 1 check tokens too, as do the cases in which a
// holder is cut off, killed, frozen or deleted.
func fencingCases() []testCase {
	return slices.Concat(
		testCase{name: "TokensRise", run: tokensRise}.only(writer),
		testCase{name: "TokensRiseAfterIdling", run: tokensRiseAfterIdling, lapses: true}.only(writer),
		testCase{name: "TokenOffset", run: tokenOffset}.only(writer),
	)
}

func tokensRise(e *env) {
	peers := []*peer{e.client(), e.client()}
	r := &room{e: e}
	for i, mode := range "wwwrwrrwwrww" {
		p := peers[i/2%len(peers)]
		l := p.reader()
		if mode == 'w' {
			l = p.writer()
		}
		lease := e.lock(l)
		r.visit(lease, mode == 'w')
		e.unlock(lease)
	}
}

// A counter that lapses with its name, or lives in a client, would start again.
func tokensRiseAfterIdling(e *env) {
	a := e.client()
	var token int64
	for range 3 {
		lease := e.lock(a.writer())
		token = lease.Token()
		e.unlock(lease)
	}
	e.must(a.Close(), "Close")
	e.sleep(e.ttl() * 5 / 4)
	e.fenced(token, e.start(e.ctx, e.client().writer()).granted(e.recovery()))
}

func tokenOffset(e *env) {
	const offset = 1 << 61
	plain := e.lock(e.client().writer())
	e.unlock(plain)
	e.settings.TokenOffset = offset
	lease := e.lock(e.client().writer())
	e.fenced(plain.Token()+offset, lease)
	if lease.Token() >= 2*offset {
		e.fatalf("the token %d has the offset %d in it twice", lease.Token(), offset)
	}
}
