package conformance

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/dlock/dlock"
)

// maxValue is the size of the largest record.
const maxValue = 256 << 10

// The cases of Servers check that a record survives what the set-up declares.
func recordCases() []testCase {
	return slices.Concat(
		testCase{name: "GetSeesPut", run: getSeesPut}.only(writer),
		testCase{name: "GetIgnoresAMinority", run: getIgnoresAMinority}.only(writer),
		testCase{name: "GetInAnOutage", run: getInAnOutage, slow: true}.only(writer),
		testCase{name: "OutlivesItsWriter", run: recordOutlivesItsWriter, lapses: true}.only(writer),
		testCase{name: "Values", run: recordValues}.only(writer),
		testCase{name: "KeepZeroDeletes", run: keepZeroDeletes}.only(writer),
		testCase{name: "Expires", run: recordsExpire, slow: true}.only(writer),
		testCase{name: "Names", run: recordNames, slow: true}.only(writer),
		testCase{name: "PrefixesKeepApart", run: recordPrefixesKeepApart}.only(writer),
		testCase{name: "IsNoEntry", run: recordIsNoEntry}.only(writer),
		testCase{name: "LeavesNothing", run: recordsLeaveNothing, lapses: true, slow: true}.only(writer),
	)
}

// Both clients have read each earlier state, so one that kept a copy would show it.
func getSeesPut(e *env) {
	e.settings.TokenOffset = 1 << 40
	peers := []*peer{e.recorder(), e.client()}
	all := func(value string, token int64) {
		for _, p := range peers {
			p.gets(lockName, value, token)
		}
	}
	all("", 0)
	for i := range 4 {
		lease := e.lock(peers[i%2].writer())
		value := "hold " + strconv.Itoa(i)
		for range 2 {
			value += "!"
			e.put(lease, value)
			all(value, lease.Token())
		}
		e.unlock(lease)
		all(value, lease.Token())
	}
}

// One server misses a put, and then a deletion. Each time it is the first to answer.
func getIgnoresAMinority(e *env) {
	e.recorder()
	first, rest := e.apart()
	p := e.client()
	p.warm()
	for _, keep := range []time.Duration{longKeep, 0} {
		lease := e.start(e.ctx, p.writer()).granted(e.recovery())
		e.put(lease, "old")
		e.sleep(settle) // a put returns at a majority

		first.Refuse()
		e.putFor(lease, "new", keep)
		e.unlock(lease)

		first.Heal()
		judge := e.client()
		if rest.Delay(0, settle/2); keep == 0 {
			judge.getsNothing(lockName)
		} else {
			judge.gets(lockName, "new", lease.Token())
		}
		rest.Heal()
		p = judge // whose connections to the first server are open
	}
}

// ErrNoRecord would say that the work has not been done.
func getInAnOutage(e *env) {
	p := e.recorder()
	token := p.write(lockName, "kept", longKeep)
	p.gets(lockName, "kept", token)
	p.refuse()
	e.is(e.bounded(e.recovery(), "Get", func() error { _, err := p.Get(e.ctx, lockName); return err }), dlock.ErrUnavailable, "Get in an outage")
	p.heal()
	p.works()
	p.gets(lockName, "kept", token)
}

// A record that hung on its writer's lease or session would go with the hold.
func recordOutlivesItsWriter(e *env) {
	p, dead := e.recorder(), e.client()
	old := e.lock(dead.writer())
	e.put(old, "last words")
	dead.silence()
	lease := e.start(e.ctx, p.writer()).granted(e.lapse())
	p.gets(lockName, "last words", old.Token())
	e.unlock(lease)
	e.sleep(settle)
	p.gets(lockName, "last words", old.Token())
}

func recordValues(e *env) {
	a, b := e.recorder(), e.client()
	noise := make([]byte, maxValue+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // never fails
	lease := e.lock(a.writer())
	for _, value := range []string{"", "\x00", "0", "007", " a\r\n", "\xff\xfe\x00\x80", `{"dlock":1}`, `'"; -- %s $1`, string(noise[:maxValue]), "short", ""} {
		e.put(lease, value)
		b.gets(lockName, value, lease.Token())
	}
	if err := lease.Put(e.ctx, noise, longKeep); err == nil {
		e.fatalf("Put accepted %d bytes", len(noise))
	}
	b.gets(lockName, "", lease.Token())
	e.unlock(lease)
}

func keepZeroDeletes(e *env) {
	a, b := e.recorder(), e.client()
	aside := a.write(asideName, "spared", longKeep)
	a.write(lockName, "", 0) // there is none to delete
	b.getsNothing(lockName)
	a.write(lockName, "an earlier hold's", longKeep)

	lease := e.lock(b.writer())
	for range 2 {
		e.putFor(lease, "not to be stored", 0)
		a.getsNothing(lockName)
		e.put(lease, "again")
		a.gets(lockName, "again", lease.Token())
	}
	e.busy(a.writer())
	e.unlock(lease)
	a.gets(asideName, "spared", aside)
}

// Each put brings its own keep, whatever that of the record before it.
func recordsExpire(e *env) {
	a, b := e.recorder(), e.client()
	a.write("extended", "brief", shortKeep)
	extended := a.write("extended", "lasting", longKeep)
	forever := a.write("forever", "lasting", time.Duration(1<<63-1))
	a.write("shortened", "lasting", longKeep)
	a.write("shortened", "brief", shortKeep)

	lease := e.lock(a.writer())
	began := time.Now()
	e.putFor(lease, "brief", shortKeep)
	e.unlock(lease)
	if b.expires(lockName); time.Since(began) < shortKeep {
		e.fatalf("a record that was put for %v is gone after %v", shortKeep, time.Since(began))
	}
	b.expires("shortened")
	b.gets("extended", "lasting", extended)
	b.gets("forever", "lasting", forever)
}

// All have a record at once, so two names that share a key show one value.
func recordNames(e *env) {
	a, b := e.recorder(), e.client()
	names := awkwardNames()
	tokens := make([]int64, len(names))
	for i, name := range names {
		tokens[i] = a.write(name, strconv.Itoa(i), longKeep)
	}
	for i, name := range names {
		b.gets(name, strconv.Itoa(i), tokens[i])
	}
}

func recordPrefixesKeepApart(e *env) {
	a := e.recorder()
	token := a.write(lockName, "ours", longKeep)
	e.settings.Prefix = new(*e.settings.Prefix + "other-")
	other := e.client()
	other.warm()
	other.getsNothing(lockName)
	other.write(lockName, "theirs", longKeep)
	other.write(lockName, "", 0)
	a.gets(lockName, "ours", token)
}

// A record blocks nobody, is not listed, and is spared by what ends a hold.
func recordIsNoEntry(e *env) {
	a, b := e.recorder(), e.client()
	token := a.write(lockName, "kept", longKeep)
	for _, l := range []dlock.Locker{b.reader(), b.writer()} {
		lease, err := e.try(e.ctx, l)
		e.must(err, "TryLock of a name that has only a record")
		e.unlock(lease)
	}
	if _, err := b.Inspect(e.ctx, lockName); !errors.Is(err, errors.ErrUnsupported) {
		e.eventually(prompt, "Inspect and Names to leave out a name that has only a record", func() bool {
			return len(b.inspect()) == 0 && len(b.names()) == 0
		})
		lease := e.lock(a.writer())
		e.put(lease, "kept")
		if token = lease.Token(); len(b.inspect()) != 1 || !slices.Equal(b.names(), []string{lockName}) {
			e.fatalf("one holder with a record gives the entries %+v and the names %q", b.inspect(), b.names())
		}
		e.must(b.ForceBreak(e.ctx, lockName), "ForceBreak")
	}
	b.gets(lockName, "kept", token)
}

// Nobody touches these names again, so no later call can tidy them.
func recordsLeaveNothing(e *env) {
	p := e.recorder()
	e.needHook(e.h.Count != nil, "Count")
	before := e.stored()
	for _, name := range numbered("expired", 5) {
		p.write(name, "brief", shortKeep)
	}
	for _, name := range numbered("deleted", 5) {
		p.write(name, "brief", shortKeep)
		p.write(name, "", 0)
	}
	p.getsNothing("never put")
	e.drains(before)
}
