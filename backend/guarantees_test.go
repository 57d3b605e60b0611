package backend_test

import (
	"encoding/json"
	"net/url"
	"testing"

	"pgregory.net/rapid"

	"github.com/dlock/dlock/backend"
)

func TestRequireAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]backend.Guarantees{
		"consensus":                            backend.Consensus,
		" Consensus, FIFO\n":                   backend.Consensus | backend.FIFO, //nolint:gocritic // the spaces are the case
		"survives-restart|SURVIVES_NODE_LOSS,": backend.SurvivesRestart | backend.SurvivesNodeLoss,
		"none":                                 0,
	} {
		if u, err := backend.ParseURL("net://h?require=" + url.QueryEscape(text)); err != nil || u.Require != want || len(u.Params) > 0 {
			t.Errorf("require=%q gave %#v, %v; want %v", text, u, err, want)
		}
	}
}

func TestGuaranteesSurviveTextAndJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g := backend.Guarantees(rapid.Uint32Range(0, 63).Draw(t, "flags")) // some have no name
		data, err := json.Marshal(g)
		var back backend.Guarantees
		if err != nil || data[0] != '"' || json.Unmarshal(data, &back) != nil || back != g {
			t.Fatalf("%d became %s and then %d: %v", g, data, back, err)
		}
	})
}

func TestGuaranteesFromJSON(t *testing.T) {
	const before = backend.SurvivesClockJump
	for data, want := range map[string]struct {
		flags backend.Guarantees
		fails bool
	}{
		`3`:           {flags: backend.FIFO | backend.SurvivesRestart}, // as they were stored before they had a text form
		`"fifo"`:      {flags: backend.FIFO},
		`null`:        {flags: before},
		`"fifo,typo"`: {before, true},
		`true`:        {before, true},
	} {
		g := before
		if err := json.Unmarshal([]byte(data), &g); g != want.flags || (err != nil) != want.fails {
			t.Errorf("%s gave %v and %v, want %+v", data, g, err, want)
		}
	}
}
