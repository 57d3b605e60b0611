package workload

import (
	"cmp"
	"testing"
	"time"

	"github.com/dlock/dlock"
)

func held(mode dlock.Mode, token int64, granted, ended time.Duration) *Call {
	return &Call{
		Names: Contended[:1], Mode: mode, Tokens: []int64{token},
		Returned: granted, Unlocked: ended, ValidUntil: Never, Downgraded: Never, Told: Never,
	}
}

func write(token int64, granted, ended time.Duration) *Call {
	return held(dlock.Write, token, granted, ended)
}

func read(token int64, granted, ended time.Duration) *Call {
	return held(dlock.Read, token, granted, ended)
}

func permit(granted, ended time.Duration) *Call { return held(dlock.Permit, 1, granted, ended) }

func (c *Call) with(change func(*Call)) *Call {
	change(c)
	return c
}

func TestChecksJudgeHistories(t *testing.T) {
	elsewhere := func(c *Call) { c.Names = Contended[1:] }
	both := func(c *Call) { c.Names, c.Tokens = Contended, []int64{1, 1} }
	downgradedAt3 := func(c *Call) { c.Downgraded = 3 }
	lapsedAt3 := func(c *Call) { c.Told, c.Grace, c.ValidUntil = 2, 1, 3 }
	toldLate := func(c *Call) { c.Told, c.Grace, c.ValidUntil = 3, 2, 3 }
	turnOf := func(client *dlock.Client) func(*Call) { return func(c *Call) { c.Client, c.Cohort = client, true } }
	ours, theirs := turnOf(new(dlock.Client)), turnOf(new(dlock.Client))

	for name, c := range map[string]struct {
		calls []*Call
		want  Kind
	}{
		"writers in turn":                {[]*Call{write(1, 1, 5), write(2, 6, 9)}, ""},
		"a grant as the last hold ends":  {[]*Call{write(1, 1, 5), write(2, 5, 9)}, ""},
		"readers together, in any order": {[]*Call{read(3, 1, 9), read(2, 3, 5)}, ""},
		"a reader with the write token":  {[]*Call{write(1, 1, 2), read(1, 3, 4)}, ""},
		"two names at once":              {[]*Call{write(1, 1, 9), write(1, 1, 9).with(elsewhere)}, ""},
		"a pause past the lease":         {[]*Call{write(1, 8, 9).with(lapsedAt3), write(2, 4, 6)}, ""},
		"as many as there are permits":   {[]*Call{permit(1, 9), permit(2, 4), permit(4, 9)}, ""},
		"a reader after a downgrade":     {[]*Call{write(1, 1, 9).with(downgradedAt3), read(1, 4, 5)}, ""},
		"turns that share a token":       {[]*Call{write(1, 1, 2).with(ours), write(1, 2, 3).with(ours)}, ""},

		"two writers":                   {[]*Call{write(1, 1, 5), write(2, 4, 9)}, Exclusion},
		"a writer inside another":       {[]*Call{write(1, 1, 9), write(2, 3, 4)}, Exclusion},
		"a writer beside a reader":      {[]*Call{read(1, 1, 5), write(2, 4, 9)}, Exclusion},
		"a reader beside a writer":      {[]*Call{write(1, 1, 5), read(2, 4, 9)}, Exclusion},
		"a writer beside a last reader": {[]*Call{read(1, 1, 9), read(2, 2, 3), write(3, 4, 5)}, Exclusion},
		"a permit too many":             {[]*Call{permit(1, 9), permit(2, 9), permit(3, 9)}, Exclusion},
		"a permit beside a reader":      {[]*Call{read(1, 1, 9), permit(2, 9)}, Exclusion},
		"a reader before a downgrade":   {[]*Call{write(1, 1, 9).with(downgradedAt3), read(1, 2, 5)}, Exclusion},
		"a writer after a downgrade":    {[]*Call{write(1, 1, 9).with(downgradedAt3), write(2, 4, 5)}, Exclusion},
		"a writer beside a Multi":       {[]*Call{write(1, 1, 9).with(both), write(2, 2, 3).with(elsewhere)}, Exclusion},

		"a grant within the grace period": {[]*Call{write(1, 1, 9).with(toldLate), write(2, 4, 5)}, ToldFirst},

		"a token repeats":                {[]*Call{write(1, 1, 2), write(1, 3, 4)}, TokenOrder},
		"a token falls":                  {[]*Call{write(2, 1, 2), write(1, 3, 4)}, TokenOrder},
		"a writer with a reader's token": {[]*Call{read(5, 1, 3), read(2, 2, 3), write(5, 4, 5)}, TokenOrder},
		"a reader below the last writer": {[]*Call{write(2, 1, 2), read(1, 3, 4)}, TokenOrder},
		"two cohorts share a token":      {[]*Call{write(1, 1, 2).with(ours), write(1, 2, 3).with(theirs)}, TokenOrder},
	} {
		if got := cmp.Or(CheckExclusion(c.calls), CheckToldFirst(c.calls), Fences{}.Check(c.calls), &Violation{}); got.Kind != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestFencesRememberTokensBetweenRounds(t *testing.T) {
	fences := Fences{}
	if v := fences.Check([]*Call{write(5, 1, 2), read(7, 3, 4)}); v != nil {
		t.Fatal(v)
	}
	for _, stale := range []*Call{write(7, 6, 7), read(4, 6, 7)} {
		if fences.Check([]*Call{stale}) == nil {
			t.Errorf("the token %d of a %s hold was accepted", stale.Tokens[0], stale.Mode)
		}
	}
}
