package workload

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dlock/dlock"
)

// The kinds that concern records, watches and labels.
const (
	StaleRecord Kind = "stale record"
	LatePut     Kind = "late put"
	FalseSight  Kind = "false sighting"
)

// A register is what happened to the record of one name.
//
// Its Puts have one true order, with no search: by token, and within a hold as they
// were made. A version is a place in that order, from 1. Version 0 is the empty start.
type register struct {
	puts, gets []*Access
}

// registers keeps the order of the Gets, and leaves out those that failed. A Put
// that failed stays, since it may have been stored.
func registers(accesses []*Access) (list []register) {
	byName := map[string]register{}
	for _, a := range accesses {
		r := byName[a.Name]
		if a.Put {
			r.puts = append(r.puts, a)
		} else if a.succeeded() {
			r.gets = append(r.gets, a)
		}
		byName[a.Name] = r
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		slices.SortStableFunc(byName[name].puts, func(a, b *Access) int { return cmp.Compare(a.Token, b.Token) })
		list = append(list, byName[name])
	}
	return list
}

func (a *Access) succeeded() bool { return a.Err == nil && a.Returned != Never }

// explains reports whether get could have read what this Put left.
func (a *Access) explains(get *Access) bool {
	if get.Token == 0 { // a server's clock may run fast
		return get.Returned >= a.Asked+a.Keep-a.Keep/50
	}
	return get.Returned >= a.Asked && a.Keep > 0 && get.Value == a.Value && get.Token == a.Token
}

// versions returns the one that each Get has read. Where several explain "no record"
// it takes the oldest that is allowed, which asks least of the Gets that follow.
func (r register) versions() ([]int, *Violation) {
	read := make([]int, len(r.gets))
	for i, get := range r.gets {
		var least int
		var witness *Access
		for v, put := range r.puts {
			if put.succeeded() && put.Returned < get.Asked {
				least, witness = v+1, put
			}
		}
		for j, earlier := range r.gets[:i] {
			if earlier.Returned < get.Asked && read[j] > least {
				least, witness = read[j], earlier
			}
		}
		if least == 0 && get.Token == 0 {
			continue
		}
		least = max(least, 1)
		ahead := slices.IndexFunc(r.puts[least-1:], func(put *Access) bool { return put.explains(get) })
		if ahead >= 0 {
			read[i] = least + ahead
			continue
		}
		why := "which nobody had put"
		if witness != nil {
			why = fmt.Sprintf("after %v gave %s", witness, witness.outcome())
		}
		return nil, &Violation{StaleRecord, get.Name, get.Returned, fmt.Sprintf("%v gives %s, %s", get, get.outcome(), why)}
	}
	return read, nil
}

// CheckRecords checks rule 13 for names that began with no record: a Get reads
// what was put, and nothing older than a Put or a Get that had returned before it.
// So it also finds a late Put that has replaced the next holder's.
func CheckRecords(accesses []*Access) *Violation {
	for _, r := range registers(accesses) {
		if _, v := r.versions(); v != nil {
			return v
		}
	}
	return nil
}

// CheckPutsEndWithTheHold is for accesses that have passed [CheckRecords]. It checks
// that a Put with no answer has happened, or never will, by the time of the next
// grant: a Get that follows that grant has the last word on it.
func CheckPutsEndWithTheHold(calls []*Call, accesses []*Access) *Violation {
	holds := spans(calls, valid)
	for _, r := range registers(accesses) {
		read, _ := r.versions()
		for i, get := range r.gets {
			if get.Token == 0 {
				continue
			}
			over := Never
			for _, s := range holds[get.Name] {
				if s.token > get.Token {
					over = min(over, s.Returned)
				}
			}
			for j, earlier := range r.gets[:i] {
				if earlier.Asked > over && earlier.Returned < get.Asked && read[j] < read[i] {
					return &Violation{LatePut, get.Name, get.Returned, fmt.Sprintf("%v gives %s, whose hold was over by %s, though %v gave %s",
						get, get.outcome(), Seconds(over), earlier, earlier.outcome())}
				}
			}
		}
	}
	return nil
}

// labelMark starts the label of a call. Other entries have their client's.
const labelMark = "for "

// label says what a call asked for, so that an entry can be checked against itself.
func label(c *Call, action Action) string {
	mode := string(c.Mode)
	if action == Downgrade {
		mode += " " + string(dlock.Read)
	}
	return fmt.Sprint(labelMark, c.Worker, " ", mode, " ", strings.Join(c.Names, " "))
}

// CheckSightings checks what rules 14 and 15 say of each state that Watch yields:
// it has only holders, which may hold together, each with the label of its own call.
func CheckSightings(sightings []Sighting) *Violation {
	for _, s := range sightings {
		for _, e := range s.Holders {
			words, fault := strings.Fields(e.Label), ""
			switch {
			case !e.Held || e.Foreign:
				fault = "one is no holder of this workload"
			case len(s.Holders) > 1 && Conflict(e.Mode, s.Holders[0].Mode), e.Mode == dlock.Permit && len(s.Holders) > Permits:
				fault = "they conflict"
			case strings.HasPrefix(e.Label, labelMark) && (!slices.Contains(words, string(e.Mode)) || !slices.Contains(words, s.Name)):
				fault = "one has the label of another call"
			default:
				continue
			}
			return &Violation{FalseSight, s.Name, s.At, fmt.Sprintf("%v, and %s", s, fault)}
		}
	}
	return nil
}
