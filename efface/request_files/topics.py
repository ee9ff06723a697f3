"""Detect whether a text mentions erasure, another right or a decision.

Matching is deliberately loose and covers many languages, because a match only raises a question.
Erasing a row, or leaving it out, needs the exact words of `vocabulary`.
"""

import re
from collections.abc import Iterator
from enum import Flag, auto

from efface.request_files.vocabulary import normalise_phrase


class Topic(Flag):
    NONE = 0
    ERASURE = auto()
    APPROVAL = auto()
    OTHER_RIGHT = auto()
    REFUSAL = auto()
    """Denied, withdrawn, on hold, unverified, pending or a test."""
    NEGATION = auto()
    OBSTACLE = OTHER_RIGHT | REFUSAL


# `stem*` matches the start of a word, `*stem*` any substring, and `_` joins consecutive words.
_PATTERNS = {
    Topic.ERASURE: """
        delet* erase* erasing erasure* forget forgotten remov* purge* wipe wiped redact* rtbf
        anonymi* destroy* art_17 article_17 close_my close_account closure del
        *losch* *loesch* entfern* vergessen* effac* supprim* suppression* oubli* supres* suprim*
        borrar* borrad* borren elimin* olvid* cancellaz* cancellar* cancellate rimuov* rimoz* oblio
        *verwijder* wissen vergetel* apagar apagamento apague* exclu* esquec* usun* skasow* radera*
        radering* ta_bort slet slett* poist* kustut* dzēst* dzēš* ištrin* smaz* vymaz* výmaz*
        izbris* obris* brisanj* töröl* törl* șterg* sil silin* silme* silinme* esborr* ezabat* eyða
        eyðing* *hapus* padam* xóa burahin futa kufuta dileu scrios* fshi* διαγρ* удал* стере*
        видал* изтри* обриш* брисањ* *מחק* *מחיק* *حذف* *مسح* *हटा* *मिटा* *মুছ* *ลบ* *削除* *消去*
        *退会* *删除* *刪除* *注销* *삭제* *탈퇴*""",
    Topic.APPROVAL: """
        approv* accepted granted upheld authorised authorized verified confirmed signed_off
        genehmig* freigegeben freigabe* bewilligt stattgegeben bestätigt verifiziert approuv*
        accepté acceptée accordé accordée validé validée aprobad* aceptad* concedid* estimada
        accolt* accettat* goedgekeurd toegewezen
        akkoord aprovad* deferid* zatwierdz* godkänd* beviljad*
        godkend* godkjen* hyväksy* schválen* jóváhagy* aprobat* onaylan* disetujui εγκρ* одобр*
        схвал* *אושר* *موافق* *承認* *批准* *승인*""",
    Topic.OTHER_RIGHT: """
        access sar download* export exports copy copies portab* rectif* correct correction* amend*
        restrict* object objection* unsubscribe opt_out optout opt_me not_sell not_share t_sell
        to_know know_what stop_sending stop_processing stop_emailing stop_using update_my change_my
        see_my view_my send_me complain* disclos* deactivat* art_15 art_16 art_18 art_20 art_21
        article_15 article_16 article_18 article_20 article_21
        *auskunft* *kopie* herunterlad* berichtig* korrigier* *widerspr* einschränk* übertragbar*
        abmeld* abbestell* accès copie télécharg* opposition désabonn* désinscri* acceso acceder
        copia descarg* corregir oposición limitación accesso scaric* rettific* opposizione inzage*
        inzien bezwaar afmeld* uitschrijv* acesso acessar baixar retific* corrigir oposição dostęp*
        kopia kopię pobierz sprostow* sprzeciw* tillgång registerutdrag rättelse* invändning*
        indsigt* innsyn* kopi kopio* oikais* koopia přístup* hozzáfér* másolat* erişim* kopya* akses
        unduh* salinan πρόσβασ* αντίγραφ* доступ* копи* копі* скача* исправ* отпис* *עותק* *עיון*
        *نسخة* *تنزيل* *開示* *訂正* *ダウンロード* *利用停止*
        *下载* *下載* *导出* *副本* *更正* *查阅* *열람* *정정* *다운로드*""",
    Topic.REFUSAL: """
        deny denied denial* reject* refus* declin* dismissed withdr* revok* retract* rescind*
        cancelled canceled hold holds litigat* lawsuit* subpoena* court_order investigat* disput*
        fraud* retain* retention preserv* keep exempt* blocked frozen paused postpon* defer deferred
        unverified unconfirmed not_verified not_confirmed not_approved
        pending awaiting waiting wait in_review under_review not_yet skip
        mistake in_error wrong_person changed_mind their_mind her_mind his_mind my_mind never_mind
        not_delete not_erase t_delete t_erase not_process not_proceed not_action not_touch t_touch
        ineligible test dummy failed failure stopped flagged wrong
        abgelehnt* ablehn* zurückgezogen* zurückgenommen* widerruf* storniert* *aufbewahr* behalten
        gesperrt* *sperre* *sperrvermerk* rechtsstreit* ausstehend* unbestätigt* rejet* annul*
        retiré retirés retirée retirées
        litige* conserver conservar conservare attente denegad* rechaz* desestim* retirad*
        cancelad* litigio* pendiente* bloquead* rifiut* respint* ritirat* attesa sospes*
        contenzioso afgewezen afgekeurd
        geweigerd ingetrokken geannuleerd bewaren bewaarplicht afwachting
        recusad* rejeit* negad* indeferid* pendente* odrzuc* odmow* wycofan* wstrzyman* oczekuj*
        avslag* avslå* återkall* afvist avvist hylät* peruttu zamítn* elutasít* respins* reddedil*
        ditolak απορρ* отклон* отказ* отозв* відхил* *נדח* *مرفوض* *却下* *拒否* *保留* *取り下げ*
        *拒绝* *驳回* *撤回* *거부* *반려* *보류* *철회*""",
    Topic.NEGATION: "not dont don_t never nicht niet pas inte ikke nie não не",
}
_MIN_STEM_LENGTH = 3
_MAY_HOLD_WORDS = re.compile(r"[A-Za-z]{3}|[^\x00-\x7f]")
_URL = re.compile(r"https?://\S+")


def _index_patterns(wildcard_count: int) -> dict[str, Topic]:
    return {
        normalise_phrase(pattern): topic
        for topic, patterns in _PATTERNS.items()
        for pattern in patterns.split()
        if pattern.count("*") == wildcard_count
    }


_WORDS, _STEMS, _SUBSTRINGS = map(_index_patterns, range(3))
_MAX_STEM_LENGTH = max(map(len, _STEMS))
_ANY_SUBSTRING = re.compile("|".join(map(re.escape, _SUBSTRINGS)))


def find_topics(text: str) -> Topic:
    """Return every topic that a word of `text` mentions."""
    topics = Topic.NONE
    if _MAY_HOLD_WORDS.search(text) and not _URL.fullmatch(text):
        for topic in filter(None, _match_patterns(normalise_phrase(text))):
            topics |= topic
    return topics


def _match_patterns(normalised: str) -> Iterator[Topic | None]:
    previous = ""
    for word in normalised.split():
        yield _WORDS.get(word)
        yield _WORDS.get(f"{previous} {word}")
        for length in range(_MIN_STEM_LENGTH, min(len(word), _MAX_STEM_LENGTH) + 1):
            if topic := _STEMS.get(word[:length]):
                yield topic
        previous = word
    yield from map(_SUBSTRINGS.get, _ANY_SUBSTRING.findall(normalised))
