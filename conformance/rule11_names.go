package conformance

import (
	"slices"
	"strings"

	"github.com/dlock/dlock"
)

func nameCases() []testCase {
	return slices.Concat(
		testCase{name: "NeverInteract", run: namesNeverInteract}.only(writer),
		testCase{name: "PrefixesKeepApart", run: prefixesKeepApart}.only(writer),
		testCase{name: "Invalid", run: invalidNames}.only(writer),
	)
}

// awkwardNames has groups that a careless layout would merge or nest, and text
// that means something to a store, a script or a query.
func awkwardNames() []string {
	long := strings.Repeat("x", 1023)
	return []string{
		"a", "A", "a ", " a", "a\n", "a\x00", "a\x00b",
		"a/", "/a", "a/b", "a//b", "a_b", "a:b", "a%2Fb", "a%2fb", "a%252Fb", "%",
		"/", ".", "..", "a/..", "zookeeper",
		"{a}", "{a}b", "}", "{}", "a:queue", "a:readers", "{a}:queue", "token",
		"*", "a*", "?", "[a]", `\`, `'"; --`, "%s%d", "$1",
		"\u00e9", "e\u0301", "名前", "🔒", "\u007f\u0085", "\ue000", "\ufffd", "\uffff",
		long + "x", long + "y", strings.Repeat("/", 1024), strings.Repeat("🔒", 256),
	}
}

// All are held at once, then each is shown to be a lock of its own.
func namesNeverInteract(e *env) {
	a, b := e.client(), e.client()
	names := awkwardNames()
	leases := make([]*dlock.Lease, len(names))
	take := func(p *peer, i int) {
		var err error
		if leases[i], err = e.try(e.ctx, p.Mutex(names[i])); err != nil {
			e.fatalf("TryLock of %.40q, while other names are held: %v", names[i], err)
		}
	}
	for i := range names {
		take(a, i)
	}
	// Backwards, so that each name is also taken while those after it are held.
	for i, name := range slices.Backward(names) {
		_, err := e.try(e.ctx, b.RWMutex(name).RLocker())
		e.is(err, dlock.ErrBusy, "TryRLock of the held name "+strings.ToValidUTF8(name[:min(len(name), 40)], ""))
		e.unlock(leases[i])
		leases[i] = e.lock(b.Mutex(name))
	}
	for _, lease := range leases {
		e.unlock(lease)
	}
}

func prefixesKeepApart(e *env) {
	lease := e.lock(e.client().writer())
	e.settings.Prefix = new(*e.settings.Prefix + "other-")
	other := e.client()
	other.warm()
	e.unlock(e.lock(other.writer()))
	e.unlock(lease)
}

func invalidNames(e *env) {
	p := e.client()
	for _, name := range []string{"", strings.Repeat("x", 1025), "\xff"} {
		e.start(e.ctx, p.Mutex(name)).fails(prompt, dlock.ErrInvalidName)
	}
}
