package workload

import (
	"cmp"
	"testing"
	"time"

	"github.com/dlock/dlock"
)

func TestChecksJudgeRecords(t *testing.T) {
	putFor := func(keep time.Duration, token int64, value string, asked, returned time.Duration) *Access {
		return &Access{Name: Contended[0], Put: true, Token: token, Value: value, Keep: keep, Asked: asked, Returned: returned}
	}
	put := func(token int64, value string, asked, returned time.Duration) *Access {
		return putFor(time.Hour, token, value, asked, returned)
	}
	get := func(token int64, value string, asked, returned time.Duration) *Access {
		return &Access{Name: Contended[0], Token: token, Value: value, Asked: asked, Returned: returned}
	}
	failed := func(a *Access) *Access {
		a.Err = dlock.ErrUnavailable
		return a
	}
	holds := []*Call{write(1, 0, 10), write(2, 11, 30)}
	for name, c := range map[string]struct {
		accesses []*Access
		want     Kind
	}{
		"nothing, then the put":        {[]*Access{get(0, "", 1, 2), put(1, "a", 3, 4), get(1, "a", 5, 6)}, ""},
		"either value during a put":    {[]*Access{put(1, "a", 1, 2), put(1, "b", 3, 9), get(1, "a", 4, 5), get(1, "b", 6, 7)}, ""},
		"a failed put that was stored": {[]*Access{failed(put(1, "a", 1, 2)), get(0, "", 3, 4), get(1, "a", 5, 6)}, ""},
		"a deletion":                   {[]*Access{put(1, "a", 1, 2), putFor(0, 1, "b", 3, 4), get(0, "", 5, 6)}, ""},
		"an expiry":                    {[]*Access{putFor(4, 1, "a", 1, 2), get(0, "", 5, 6)}, ""},
		"a get that failed":            {[]*Access{put(1, "a", 1, 2), failed(get(0, "", 3, 4))}, ""},

		"a put is lost":                   {[]*Access{put(1, "a", 1, 2), get(0, "", 3, 4)}, StaleRecord},
		"an early expiry":                 {[]*Access{putFor(9, 1, "a", 1, 2), get(0, "", 5, 6)}, StaleRecord},
		"a value that nobody put":         {[]*Access{get(1, "a", 1, 2)}, StaleRecord},
		"a value before it is put":        {[]*Access{get(1, "a", 1, 2), put(1, "a", 3, 4)}, StaleRecord},
		"another hold's token":            {[]*Access{put(1, "a", 1, 2), get(2, "a", 3, 4)}, StaleRecord},
		"a get goes back":                 {[]*Access{put(1, "a", 1, 2), put(1, "b", 3, 9), get(1, "b", 4, 5), get(1, "a", 6, 7)}, StaleRecord},
		"a put overtakes the next":        {[]*Access{failed(put(1, "a", 1, 2)), put(1, "b", 3, 4), get(1, "a", 5, 6)}, StaleRecord},
		"a put replaces the next hold's":  {[]*Access{put(2, "b", 12, 13), put(1, "a", 14, 15), get(1, "a", 16, 17)}, StaleRecord},
		"a deleted record is back":        {[]*Access{put(1, "a", 1, 2), putFor(0, 1, "b", 3, 4), get(1, "a", 5, 6)}, StaleRecord},
		"an expiry uncovers an older one": {[]*Access{put(1, "a", 1, 2), putFor(1, 1, "b", 3, 4), get(1, "a", 7, 8)}, StaleRecord},

		"a put lands in the next hold": {[]*Access{failed(put(1, "a", 1, 2)), get(0, "", 12, 13), get(1, "a", 14, 15)}, LatePut},
	} {
		got := CheckRecords(c.accesses)
		if got == nil {
			got = cmp.Or(CheckPutsEndWithTheHold(holds, c.accesses), &Violation{})
		}
		if got.Kind != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestChecksJudgeSightings(t *testing.T) {
	entry := func(mode dlock.Mode, call *Call, action Action) dlock.Entry {
		return dlock.Entry{Mode: mode, Held: true, Label: label(call, action)}
	}
	writer, reader := entry(dlock.Write, write(1, 1, 2), Write), entry(dlock.Read, read(1, 1, 2), Read)
	permitted := entry(dlock.Permit, permit(1, 2), Semaphore)
	elsewhere := write(1, 1, 2).with(func(c *Call) { c.Names = Contended[1:] })
	for want, states := range map[Kind][][]dlock.Entry{
		"": {nil, {writer}, {reader, reader}, {permitted, permitted}, {entry(dlock.Read, write(1, 1, 2), Downgrade), reader}},
		FalseSight: {
			{writer, writer}, {reader, writer}, {permitted, permitted, permitted}, {{Mode: dlock.Write}},
			{entry(dlock.Read, write(1, 1, 2), Write)}, {entry(dlock.Write, elsewhere, Write)},
		},
	} {
		for _, holders := range states {
			s := Sighting{Name: Contended[0], Holders: holders}
			if got := cmp.Or(CheckSightings([]Sighting{s}), &Violation{}); got.Kind != want {
				t.Errorf("%s: got %q, want %q", s, got, want)
			}
		}
	}
}
